"""Running a second model on parts of a frame, and bringing its results back."""

"""Running a checked graph: streams, stages, lanes and their supervision."""

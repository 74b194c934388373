"""Reading, pacing and admitting frames, and handing their results over."""

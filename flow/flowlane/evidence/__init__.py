"""Counting a run's frames, and writing and reading its folder. Nothing here schedules work."""

"""Putting a run together, and opening and closing its parts in order."""

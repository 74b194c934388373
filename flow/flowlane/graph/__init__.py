"""Graphs as data: building, loading and checking them."""

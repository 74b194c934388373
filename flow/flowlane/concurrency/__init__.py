"""Threads, tasks and what they wait on. Nothing here knows about frames."""

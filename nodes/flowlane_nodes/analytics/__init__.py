"""Nodes that track, count and filter detections."""

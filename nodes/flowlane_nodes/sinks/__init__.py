"""Nodes that send results to other systems."""

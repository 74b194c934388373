"""Tensors and the pools they come from."""

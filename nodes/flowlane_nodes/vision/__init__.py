"""From frames to tensors, and from a model's outputs to predictions."""

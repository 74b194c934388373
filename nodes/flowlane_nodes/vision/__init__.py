"""From frames to tensors, from tensors to predictions, and back onto frames."""

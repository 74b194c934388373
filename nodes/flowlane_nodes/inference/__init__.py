"""Running models: the `infer` node and its providers."""

"""Running models: the `infer` node, and choosing, timing and compiling for a provider."""

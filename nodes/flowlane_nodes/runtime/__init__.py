"""What models, GPU lanes and providers all build on. It knows nothing of any of them."""

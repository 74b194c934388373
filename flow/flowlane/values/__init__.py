"""The values that nodes exchange."""

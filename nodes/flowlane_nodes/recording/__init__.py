"""Writing a run down."""

"""Reading a run's folder back."""

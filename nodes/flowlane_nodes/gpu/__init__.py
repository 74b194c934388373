"""What runs on a GPU lane, whichever library does the work."""

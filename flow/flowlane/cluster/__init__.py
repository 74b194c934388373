"""A run whose streams are shared out over Ray actors. Its observers and its books stay here."""

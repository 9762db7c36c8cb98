"""A trained model, its specification and its file."""

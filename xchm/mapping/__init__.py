"""From a cube and a model to a stored map."""

"""From a cube and a model to a lazy map."""

"""From a few field plots and an orthophoto to a model (Kröber et al. 2023)."""

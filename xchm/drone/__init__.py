"""Map what was measured in field plots from a drone's orthophoto (Kröber et al. 2023)."""

"""Predictors for square plots of a drone's orthophoto (Kröber et al. 2023).

Tiles are float32 (tile, band, y, x), from 0 to 1, with NaN where the image is missing.
"""

"""Mixing, calibration and scores. Arrays only."""

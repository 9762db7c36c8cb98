"""Calibrate and score a model's errors. This package works on plain arrays only."""

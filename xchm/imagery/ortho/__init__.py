"""A drone's orthophoto: which band is which, and its pixels at a model's size."""

"""From users' Sentinel-2 data to a cube that the networks can read."""

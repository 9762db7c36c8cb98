"""Turn users' Sentinel-2 data into a cube that the networks can read."""

"""Store maps in Zarr and in cloud-optimised GeoTIFFs, and resume unfinished ones."""

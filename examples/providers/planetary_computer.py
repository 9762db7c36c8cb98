"""Planetary Computer needs no account. Put your LiDAR heights and your area beside this script."""

import xchm

# Don't sign anything: its tokens expire within the hour, so each reader renews its own.
ds = xchm.open_stac("planetary-computer", geometry="forest.gpkg", datetime="2023")

model = ds.chm.fit("lidar_chm.tif", architecture="attention")
ds.chm.predict(model).chm.to_zarr("map.zarr")

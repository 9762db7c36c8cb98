"""Copernicus Data Space needs its S3 keys, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.

Put your LiDAR heights and your area beside this script.
"""

import xchm

# A free account has four connections, so keep to one process.
ds = xchm.open_stac("cdse", geometry="forest.gpkg", datetime="2023")

# Its files are slow to decode, so keep what was read for the next fit.
model = ds.chm.fit("lidar_chm.tif", architecture="attention", cache="imagery")
ds.chm.predict(model).chm.to_zarr("map.zarr")

"""Earth Search needs no account. Put your LiDAR heights and your area beside this script."""

import xchm

# A few overcast items don't say whether their pixels carry the +1000 offset.
ds = xchm.open_stac("earth-search", geometry="forest.gpkg", datetime="2023", skip="ambiguous")

model = ds.chm.fit("lidar_chm.tif", architecture="attention")
ds.chm.predict(model).chm.to_zarr("map.zarr")

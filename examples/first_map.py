"""Train on one year's imagery and a LiDAR raster, then map the next year. Simulated data.

With your own data, replace the cubes with any Sentinel-2 cube, and the heights with a path.
"""

import xchm


def main(size: int = 128, members: int = 2, max_steps: int = 100) -> None:
    cube, height = xchm.sample.forest(size, dates=8, year=2023)
    model = cube.chm.fit(height, members=members, max_steps=max_steps)
    model.save("model.safetensors")
    print(model)

    next_year, _ = xchm.sample.forest(size, dates=10, year=2024)
    next_year.chm.predict("model.safetensors").chm.to_zarr("map.zarr")

    result = xchm.open_map("map.zarr")
    bounds = result.chm.interval(0.9)
    width = float((bounds.upper - bounds.lower).mean())
    print(f"Mean height {float(result.height.mean()):.1f} m; 90% intervals span {width:.1f} m")


if __name__ == "__main__":
    main()

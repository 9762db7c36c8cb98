"""Folders with spaces, accents, and signs that some library reads as syntax."""

import shutil

import geopandas as gpd
import pytest
import shapely

import xchm


@pytest.mark.parametrize("name", ["Forêt d'été (2023)", "!Projects [1] 50% #2"])
def test_every_kind_of_file_in_an_odd_folder(scene, model, expected, tmp_path, name):
    (cube, height), plain, folder = scene, tmp_path / "plain", tmp_path / name
    plain.mkdir()
    height.rio.to_raster(plain / "HEIGHT.TIF")
    height[::9, ::9].to_dataframe().to_csv(plain / "PLOTS.CSV", columns=["height"])
    gpd.GeoSeries([shapely.box(*height.rio.bounds())], crs=32633).to_file(plain / "all.shp")
    shutil.copytree(plain, folder)
    model.save(folder / "model")

    items = xchm.sample.write_items(cube, folder / "items")
    searched = xchm.open_stac(folder / "items", geometry=folder / "all.shp")
    assert searched.B04.equals(xchm.open_stac(items).B04)
    searched.chm.predict(folder / "model", precision="exact").chm.to_zarr(folder / "map.zarr")
    result = xchm.open_map(folder / "map.zarr")
    for reference, count in ("HEIGHT.TIF", height.size), ("PLOTS.CSV", 20):
        assert result.chm.score(folder / reference)["count"] == count
    mean = pytest.approx(float(expected.height.mean()), 1e-4)
    assert result.chm.zonal(folder / "all.shp")["mean"][0] == mean
    result.chm.to_cog(folder / "tifs")
    assert result.chm.rasterize(folder / "tifs" / "height.tif").mean() == mean


def test_a_map_in_an_odd_folder_is_known_until_it_is_replaced(expected, tmp_path):
    expected.chm.to_zarr(store := tmp_path / "plot #2")
    first, again = (xchm.open_map(store).height.data.name for _ in range(2))
    expected.assign(height=expected.height + 1).chm.to_zarr(store, overwrite=True)
    assert first == again != xchm.open_map(store).height.data.name

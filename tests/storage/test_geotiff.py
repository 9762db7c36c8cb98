import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr

import xchm
from tests.helpers import TRANSFORM, raster
from xchm import XchmError
from xchm.mapping import graph
from xchm.storage import geotiff


def test_a_lazy_map_runs_once_and_resumes(archive, tmp_path, monkeypatch):
    runs, map_tile, write = [], graph.map_tile, geotiff.write_geotiff
    monkeypatch.setattr(graph, "map_tile", lambda *a: runs.append(1) or map_tile(*a))
    result = xchm.open_stac(archive.items).chm.predict(archive.model, precision="exact", chunks=48)

    def full_disk(data, variable, *arguments):
        if variable == "n_obs":
            raise OSError("No space left")
        write(data, variable, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(geotiff, "write_geotiff", full_disk)
        with pytest.raises(OSError, match="No space"):
            result.chm.to_cog(tmp_path)
    assert not list(tmp_path.glob("*.tif"))
    files = result.chm.to_cog(tmp_path)
    assert len(runs) == 6
    assert sorted(files) == sorted(map(str, tmp_path.iterdir()))
    for name, layer in archive.map.items():
        with rasterio.open(tmp_path / f"{name}.tif") as file:
            np.testing.assert_allclose(file.read(1), layer, atol=1e-3, rtol=1e-3)
            assert (file.crs, file.transform) == ("EPSG:32633", TRANSFORM)
            assert (file.dtypes[0], file.units[0]) == (layer.dtype, layer.units)
            assert file.nodata is None if name in ("n_obs", "unfamiliar") else np.isnan(file.nodata)
            assert file.tags()["model_id"] == archive.model.identity
            assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"


def test_overviews_are_means_of_valid_pixels_and_never_negative(tmp_path):
    values = np.zeros((600, 2100), np.float32)
    values[::4, ::4], values[:, 1::2], values[:8] = 100, np.nan, np.nan
    raster(values).rename("variance").sortby("y").chm.to_cog(tmp_path)
    with rasterio.open(tmp_path / "variance.tif") as file:
        assert (file.overviews(1), file.transform) == ([2, 4, 8], TRANSFORM)
        np.testing.assert_array_equal(file.read(1), values)
    with rasterio.open(tmp_path / "variance.tif", overview_level=0) as file:
        half = file.read(1)
    assert np.isnan(half[:4]).all()
    assert np.unique(half[4:]).tolist() == [0, 50]


def test_years_get_files_of_their_own_and_nothing_else_is_touched(archive, tmp_path):
    years = xr.concat(
        [archive.map.height, archive.map.height + 1], xr.Variable("year", [2023, 2024])
    )
    (tmp_path / "notes.txt").write_text("mine")
    years.chm.to_cog(tmp_path)
    with pytest.raises(FileExistsError, match=r"height_2023\.tif.*overwrite=True"):
        years.chm.to_cog(tmp_path)
    (years * 2).chunk(x=50).chm.to_cog(tmp_path, overwrite=True)
    with rioxarray.open_rasterio(tmp_path / "height_2024.tif") as stored:
        np.testing.assert_array_equal(stored[0], years[1] * 2)
    assert {p.name for p in tmp_path.iterdir()} == {
        "notes.txt",
        "height_2023.tif",
        "height_2024.tif",
    }
    with pytest.raises(FileExistsError, match="is a file"):
        years.chm.to_cog(tmp_path / "notes.txt")
    with pytest.raises(XchmError, match="can't be file names"):
        years.rename("../height").chm.to_cog(tmp_path)


def test_an_object_store(archive, s3):
    files = archive.map.height.chunk().chm.to_cog(f"{s3.bucket}/maps")
    assert files == [f"s3://{path}" for path in s3.fs.find(s3.bucket)]
    with rasterio.MemoryFile(s3.fs.cat_file(files[0])) as memory, memory.open() as file:
        np.testing.assert_array_equal(file.read(1), archive.map.height)

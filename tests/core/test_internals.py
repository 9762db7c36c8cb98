"""If a test here fails after an upgrade, a library has changed a name in core/internals.py."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr

from xchm.core import internals

VALUES = np.arange(24, dtype=np.uint16).reshape(4, 6)
DATASET = xr.Dataset({"red": (("y", "x"), VALUES)})


@pytest.fixture
def store(tmp_path):
    DATASET.chunk(y=2).to_zarr(tmp_path / "a.zarr", zarr_format=2)
    return tmp_path / "a.zarr"


def test_xarray_tells_which_values_are_in_memory(store):
    assert internals.is_in_memory(DATASET.red.variable)
    assert not internals.is_in_memory(DATASET.chunk().red.variable)
    unread = xr.open_zarr(store, chunks=None).red.variable
    assert not internals.is_in_memory(unread)
    assert internals.is_in_memory(unread.load())


def test_dask_keeps_the_array_that_it_wrapped():
    class Source:
        shape, dtype, ndim, __getitem__ = VALUES.shape, VALUES.dtype, 2, VALUES.__getitem__

    source = Source()
    variable = xr.Variable(("y", "x"), da.from_array(source, 2, "ours-1"))
    assert internals.wrapped_array(variable, "ours-") is source
    assert internals.wrapped_array(variable, "theirs-") is None
    for edited in variable + 1, variable[1:], variable.compute():
        assert internals.wrapped_array(edited, "ours-") is None


def test_xarray_names_the_dask_arrays_of_an_opened_file(store):
    opened = internals.wrapped_array(xr.open_zarr(store).red.variable, internals.OPENED_FILE_PREFIX)
    assert opened is not None
    np.testing.assert_array_equal(opened[1:3, 2:], VALUES[1:3, 2:])


@pytest.mark.parametrize("chunks", [None, {}])
def test_xarray_leads_to_the_zarr_array_and_to_none_for_other_files(store, tmp_path, chunks):
    red = xr.open_zarr(store, chunks=chunks).red.variable
    for variable in red, red[1:]:
        (array,) = internals.source_zarr_arrays(variable)
        assert (array.store.root, array.path) == (store, "red")
    DATASET.to_netcdf(tmp_path / "a.nc")
    with xr.open_dataset(tmp_path / "a.nc", chunks=chunks) as other:
        assert internals.source_zarr_arrays(other.red.variable) == [None]


def test_zarr_lists_the_files_of_an_array_on_s3(s3, store):
    s3.fs.put(f"{store}/", f"{s3.bucket}/a.zarr", recursive=True)
    (array,) = internals.source_zarr_arrays(xr.open_zarr(f"{s3.bucket}/a.zarr").red.variable)
    files = internals.list_zarr_files(array)
    assert {name.rpartition("/")[2] for name in files} == {".zarray", ".zattrs", "0.0", "1.0"}
    assert all(details["size"] and details["ETag"] for details in files.values())


def test_dask_hashes_bytes():
    content = VALUES.view(np.uint8)
    assert isinstance(internals.hash_bytes(content), bytes)
    assert internals.hash_bytes(content) == internals.hash_bytes(content.copy())
    assert internals.hash_bytes(content) != internals.hash_bytes(content + 1)


def test_dask_shows_which_graphs_need_a_cluster(client):
    array = da.ones((8, 8), chunks=(1, 8))
    assert not internals.needs_cluster(array.rechunk((8, 1), method="tasks").dask)
    assert internals.needs_cluster(array.rechunk((8, 1), method="p2p").dask)
    assert internals.needs_cluster((array.persist() + 1).dask)

"""Store a map as cloud-optimised GeoTIFFs."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from xchm.errors import XchmError, some, warn
from xchm.files import check_suffix
from xchm.imagery.sources import sliceable
from xchm.mapping.storage.folder import Folder, open_folder
from xchm.mapping.storage.geotiff import write_geotiff
from xchm.mapping.storage.layout import Layout, as_map, rasters_of
from xchm.mapping.storage.maps import open_map, write_map

_WORK = ".xchm-cog"


def to_cog(
    data: xr.Dataset | xr.DataArray,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write one cloud-optimised GeoTIFF a variable, and a year if there are years.

    A lazy map is first stored as Zarr inside ``folder``, so the model runs once and repeating
    the call resumes it. Memory does not depend on the map's size.

    Parameters
    ----------
    folder
        A path, or a URL such as "s3://bucket/maps".
    overwrite
        Replace files of the same names. Other files are left alone.
    storage_options
        For fsspec.

    Returns
    -------
    The files, such as ``height.tif`` or ``height_2023.tif``.
    """
    data, target = as_map(data), open_folder(folder, storage_options)
    check_cog_folder(data, target, overwrite)
    files, work = _files(data), open_folder(f"{target.url}/{_WORK}", storage_options)
    if others := [n for n in data if n not in rasters_of(data) and data[n].ndim]:
        warn(f"These variables are no rasters of numbers, and are not written: {some(others)}.")
    with work.alone():
        if any(sliceable(data[name].variable) is None for name in rasters_of(data)):
            store = open_folder(f"{work.url}/map.zarr", storage_options)
            write_map(store, Layout.of(data), overwrite, assume_same=False)
            data = open_map(store.url, storage_options=storage_options)
        with work.drafts() as drafts:
            for name, (variable, index) in files.items():
                write_geotiff(data, variable, index, drafts / name)
            check_cog_folder(data, target, overwrite)  # Another run may have finished meanwhile.
            target.remove(target.children() & files.keys())  # Old and new layers must never mix.
            for name in files:
                target.take(drafts / name, name)
        target.remove_tree(_WORK)
    return [f"{target}/{name}" for name in files]


def check_cog_folder(data: xr.Dataset, target: Folder, overwrite: bool) -> None:
    children = target.children()
    if "." in children:
        raise FileExistsError(f"{target} is a file. GeoTIFFs go into a folder, one a variable.")
    if not children:
        check_suffix(target, (), "a folder of GeoTIFFs, one for each variable", "Name a folder.")
    if (taken := sorted(children & _files(data).keys())) and not overwrite:
        raise FileExistsError(
            f"{target} already has {', '.join(taken)}. Choose another folder, or pass "
            "overwrite=True."
        )


def _files(data: xr.Dataset) -> dict[str, tuple[str, tuple[int, ...]]]:
    files = {}
    for variable in rasters_of(data):
        leading = data[variable].dims[:-2]
        for index in np.ndindex(data[variable].shape[:-2]):
            labels = (str(data[dim].values[i])[:19] for dim, i in zip(leading, index, strict=True))
            name = re.sub(r"[^\w.-]", "-", "_".join([variable, *labels])) + ".tif"
            if name in files:
                raise XchmError(f"Two layers would both be {name}. Rename or drop one.")
            files[name] = variable, index
    return files

"""The pixels that a raster's file hides in other ways than by a nodata value.

An array from ``rioxarray.open_rasterio`` shows them as numbers, mostly as zeros.
"""

import warnings
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import xarray as xr

from xchm.grid.frames import Grid


@dataclass(frozen=True, eq=False, repr=False)
class FileMask:
    """``source`` and ``options`` open a raster whose ``band`` has the mask, or is alpha."""

    source: str
    transform: Any
    band: int = 1
    alpha: bool = False
    options: dict[str, str] = field(default_factory=dict)

    def hidden(self, grid: Grid) -> np.ndarray:
        """Say which pixels of a part of the file's own grid are hidden."""
        import rasterio

        rows = ((grid.y - self.transform.f) // self.transform.e).astype(int)
        columns = ((grid.x - self.transform.c) // self.transform.a).astype(int)
        window = (rows.min(), rows.max() + 1), (columns.min(), columns.max() + 1)
        with rasterio.open(self.source, **self.options) as file:
            shown = (file.read if self.alpha else file.read_masks)(self.band, window=window)
        return shown[np.ix_(rows - rows.min(), columns - columns.min())] == 0


def file_mask(raster: xr.DataArray | xr.Dataset, grid: Grid) -> FileMask | None:
    """Find the mask of the file that a raster was opened from, if it still has that grid."""
    import rasterio
    from rasterio.enums import ColorInterp, MaskFlags

    parts = [raster, *raster.data_vars.values()] if isinstance(raster, xr.Dataset) else [raster]
    source = next((str(p.encoding["source"]) for p in parts if "source" in p.encoding), "")
    if not source or source.lower().endswith((".nc", ".zarr")):
        return None
    try:
        # Its warnings were given when the raster was opened.
        with warnings.catch_warnings(action="ignore"), rasterio.open(source) as file:
            if not _holds(file, grid):
                return None
            if file.count == 2 and file.colorinterp[1] == ColorInterp.alpha:
                return FileMask(source, file.transform, 2, alpha=True)
            if file.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                return FileMask(source, file.transform)
            if file.driver == "VRT" and file.nodata is None and (vrt := _with_nodata(file)):
                folder = {"ROOT_PATH": source.removesuffix(PurePath(source).name) or "."}
                return FileMask(vrt, file.transform, options=folder)
    except OSError:  # It was loaded, and its file has gone since.
        pass
    return None


def _holds(file: Any, grid: Grid) -> bool:
    if not (file.count and file.transform.is_rectilinear):
        return False
    columns, rows = ~file.transform @ (grid.x[[0, -1]], grid.y[[0, -1]])
    return all(
        np.allclose(ends % 1, 0.5, atol=0.01)
        and round(abs(ends[1] - ends[0])) == count - 1
        and 0 < ends.min() <= ends.max() < size
        for ends, count, size in zip((rows, columns), grid.shape, file.shape, strict=True)
    )


def _with_nodata(file: Any) -> str | None:
    """Rewrite a mosaic's VRT so that GDAL fills the gaps between its tiles with NaN, not with 0."""
    root = ElementTree.fromstring(file.tags(ns="xml:VRT")["xml:VRT"])
    band = root.find("VRTRasterBand")
    if band is None or band.get("subClass", "VRTSourcedRasterBand") != "VRTSourcedRasterBand":
        return None
    band.set("dataType", "Float32")
    ElementTree.SubElement(band, "NoDataValue").text = "nan"
    return ElementTree.tostring(root, "unicode")

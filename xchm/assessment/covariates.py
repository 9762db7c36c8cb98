"""Any raster, as something to bin a map's errors by."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xchm.assessment.comparison import Key
from xchm.assessment.view import View
from xchm.errors import LabelError, XchmError
from xchm.imagery.sources import is_lazy_file
from xchm.reference.mosaic import raster_labels
from xchm.reference.raster import Raster, open_raster
from xchm.reference.reading import Reading
from xchm.reference.units import COVARIATE
from xchm.uncertainty.binning import Binning

ANY_QUANTITY = Reading(target=COVARIATE)
_FLAT = -1.0  # The aspect that ArcGIS and others give to ground that faces nowhere.


def open_layer(source: Any, what: str, view: View | None = None) -> Raster:
    if not isinstance(source, str | os.PathLike | xr.DataArray | xr.Dataset):
        raise XchmError(f"The {what} is a path or an xarray object; got {type(source).__name__}.")
    try:
        return open_raster(source, ANY_QUANTITY, view and view.grid)  # type: ignore[arg-type]
    except LabelError as error:
        cause = str(error).replace("he reference", f"he {what}")
        raise XchmError(cause.replace("Pass it, as crs=", "Set it, as .rio.write_crs")) from None


def covariate(view: View, by: Any, bins: Any) -> Key:
    is_own = isinstance(by, str) and by in view.data
    raster = open_layer(view.data[by] if is_own else by, "raster to bin by", view)
    values = raster.values
    stem = Path(raster.name).stem if isinstance(by, str | os.PathLike) else "value"
    name = str(values.attrs.get("long_name") or values.name or stem)
    is_aspect = "aspect" in f"{name} {values.name} {stem}".lower()
    period, whole = values.attrs.get("period") or (360 if is_aspect else None), _is_whole(values)
    if is_aspect and "period" not in values.attrs:  # Our own aspect has it, and has no such code.
        raster = replace(raster, missing=_FLAT)
    binning = Binning.of(bins, period=period, whole=whole)
    if values.chunks and raster.grid.matches(view.grid) and raster.is_decoded:
        # It may stem from the same lazy map.
        return Key(values.variable, binning, name, raster.units)
    try:
        # A mean of classes or of directions is neither.
        labels = raster_labels([raster], view.grid, ANY_QUANTITY, nearest=bool(whole or period))
    except LabelError as error:
        cause = str(error).replace("reference", "raster").replace("cube", "map")
        raise XchmError(cause) from None
    return Key(labels, binning, name, raster.units)


def _is_whole(values: xr.DataArray) -> bool:
    """Masking turns integers into floats. Of a lazy raster, the file's type and a sample tell."""
    facts = values.attrs | values.encoding
    if facts.get("scale_factor", 1) != 1 or facts.get("add_offset", 0) != 0:
        return False
    if values.dtype.kind in "biu":
        return True
    if values.chunks or is_lazy_file(values.variable):
        if np.dtype(facts.get("rasterio_dtype") or facts.get("dtype", float)).kind not in "iu":
            return False
        middle = tuple(slice(max(size // 2 - 256, 0), size // 2 + 256) for size in values.shape)
        values = values[middle]
    return not any(((np.floor(row) < row) | (abs(row) > 2**31)).any() for row in np.asarray(values))

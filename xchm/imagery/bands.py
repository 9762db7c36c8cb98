"""Find the bands and the cloud layers under the names that providers give them."""

import re
from functools import lru_cache

import xarray as xr

from xchm.errors import CubeError

# In order of wavelength, with Earth Search's asset keys.
BANDS = {
    "B01": "coastal",
    "B02": "blue",
    "B03": "green",
    "B04": "red",
    "B05": "rededge1",
    "B06": "rededge2",
    "B07": "rededge3",
    "B08": "nir",
    "B8A": "nir08",
    "B09": "nir09",
    "B10": "cirrus",
    "B11": "swir16",
    "B12": "swir22",
}
CLOUD_LAYERS = ("SCL", "cloud_probability", "CLP", "CLM", "QA60")

_NAMES = (
    {name.lower(): name for name in (*BANDS, *CLOUD_LAYERS)}
    | {band.lower().replace("b0", "b"): band for band in BANDS}
    | {common: band for band, common in BANDS.items()}
    | {"b08a": "B8A"}
    | dict.fromkeys(("cloud", "cld", "msk_cldprb"), "cloud_probability")
)


@lru_cache(1024, typed=True)
def standard_name(name: object) -> tuple[str | None, int]:
    """Our name for a band or cloud layer, and the resolution in its suffix, if any.

    >>> standard_name("b4"), standard_name("B04_20m"), standard_name("nir08")
    (('B04', 0), ('B04', 20), ('B8A', 0))
    """
    text = name.decode() if isinstance(name, bytes) else str(name)
    stem, metres = (*re.split(r"[_-](\d+)m$", text.strip().lower()), "0")[:2]
    return _NAMES.get(stem), int(metres)


def find_layers(data: xr.Dataset | xr.DataArray) -> dict[str, xr.DataArray]:
    """The bands in order of wavelength, then the cloud layers. Of twins, the finest."""
    found: dict[str, dict[int, tuple[object, xr.DataArray]]] = {}
    candidates = _candidates(data)
    for given, layer in candidates:
        name, metres = standard_name(given)
        if name is None:
            continue
        twins = found.setdefault(name, {})
        if metres in twins:
            raise CubeError(f"{twins[metres][0]!r} and {given!r} both mean {name}. Drop one.")
        twins[metres] = given, layer
    if not found.keys() & BANDS.keys():
        raise CubeError(
            f"No Sentinel-2 band among {[str(given) for given, _ in candidates]}. Name the "
            "variables, or the values of the 'band' coordinate, like 'B04', 'B4' or 'red'."
        )
    return {n: found[n][min(found[n])][1] for n in (*BANDS, *CLOUD_LAYERS) if n in found}


def _candidates(data: xr.Dataset | xr.DataArray) -> list[tuple[object, xr.DataArray]]:
    if isinstance(data, xr.Dataset):
        return [found for array in data.data_vars.values() for found in _candidates(array)]
    for dim in ("band", "bands", "variable"):
        if data.sizes.get(dim, 0) > 1 or (dim in data.coords and not standard_name(data.name)[0]):
            stack = data if dim in data.dims else data.expand_dims(dim)
            return [
                (name, stack.isel({dim: i})) for i, name in enumerate(stack[dim].values.tolist())
            ]
    return [(data.name, data.squeeze("band") if "band" in data.dims else data)]

"""Find the bands and the cloud layers under the names that providers give them."""

import re
from collections.abc import Collection
from functools import lru_cache

import numpy as np
import xarray as xr

from xchm.core.display import notice
from xchm.errors import CubeError, list_some, warn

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
    | {"b08a": "B8A", "swir1": "B11", "swir2": "B12", "swir_1": "B11", "swir_2": "B12"}
    | {f"red_edge_{n}": f"B0{n + 4}" for n in (1, 2, 3)}
    | dict.fromkeys(("broadnir", "nir_broad", "nir_1"), "B08")
    | dict.fromkeys(("narrownir", "nir_narrow", "nir_2"), "B8A")
    | {"coastal_aerosol": "B01", "water_vapour": "B09"}
    | dict.fromkeys(("cloud", "cld", "msk_cldprb"), "cloud_probability")
)
_LANDSAT = re.compile(r"qa_(pixel|radsat|aerosol)|pixel_qa|bqa|lwir\d*|s[rt]_b\d+|pan|tirs?\d?")
_BY_PRODUCTS = re.compile(r"(aot|wvp|visual|tci|snow|snw|msk|qa\d|datamask|qai|preview).*|.*-jp2")


def find_layers(data: xr.Dataset | xr.DataArray) -> dict[str, xr.DataArray]:
    """Give the bands in order of wavelength, then the cloud layers.

    If a band comes in several resolutions, the finest is taken.
    """
    found: dict[str, dict[int, tuple[object, xr.DataArray]]] = {}
    candidates, unused = _candidates(data), []
    special = _names_by_context([str(given) for given, _ in candidates])
    for given, layer in candidates:
        name, metres = standard_name(special.get(str(given).lower(), given))
        if name is None:
            if "x" in layer.dims:
                unused.append(str(given))
            continue
        by_resolution = found.setdefault(name, {})
        if metres in by_resolution:
            raise CubeError(
                f"{by_resolution[metres][0]!r} and {given!r} both mean {name}. Drop one."
            )
        by_resolution[metres] = given, layer
    if not found.keys() & BANDS.keys():
        raise CubeError(
            f"No Sentinel-2 band among {[str(given) for given, _ in candidates]}. Name the "
            "variables, or the values of the 'band' coordinate, like 'B04', 'B4' or 'red'."
        )
    if unused:
        tell = notice if all(_BY_PRODUCTS.fullmatch(name.lower()) for name in unused) else warn
        tell(
            "These are no Sentinel-2 bands or cloud layers, and are not used: "
            f"{list_some(unused)}. If one is a band, name it like 'B04'."
        )
    return {n: found[n][min(found[n])][1] for n in (*BANDS, *CLOUD_LAYERS) if n in found}


@lru_cache(1024, typed=True)
def standard_name(name: object) -> tuple[str | None, int]:
    """Give our name for a band or cloud layer, and the resolution in its suffix, or else 0.

    >>> standard_name("b4"), standard_name("B04_20m"), standard_name("nir08")
    (('B04', 0), ('B04', 20), ('B8A', 0))
    """
    text = name.decode() if isinstance(name, bytes) else str(name)
    stem, metres = (*re.split(r"[_-](\d+)m$", text.strip().lower()), "0")[:2]
    return _NAMES.get(stem), int(metres)


def looks_like_landsat(bands: Collection[str], metres: float) -> bool:
    """Say whether these are Landsat's bands on its 30 m grid, by number or by common name."""
    by_number = "B05" in bands and not {"B8A", "B12"} & set(bands)
    by_number &= "B08" not in bands or "B10" in bands
    by_name = "B8A" in bands and not {"B05", "B06", "B07", "B08"} & set(bands)
    return abs(metres - 30) < 1 and (by_number or by_name)


def _candidates(data: xr.Dataset | xr.DataArray) -> list[tuple[object, xr.DataArray]]:
    """List every array that may be a layer, with the name that the user gave it."""
    if isinstance(data, xr.Dataset):
        return [found for array in data.data_vars.values() for found in _candidates(array)]
    descriptions = np.atleast_1d(data.attrs.get("long_name", [])).tolist()
    for dim in ("band", "bands", "variable"):
        if data.sizes.get(dim, 0) > 1 or (dim in data.coords and not standard_name(data.name)[0]):
            stack = data if dim in data.dims else data.expand_dims(dim)
            names = stack[dim].values.tolist()
            if dim in data.coords and set(names) <= set(range(1, len(descriptions) + 1)):
                names = [_described(descriptions[int(number) - 1]) for number in names]
            return [(name, stack.isel({dim: i})) for i, name in enumerate(names)]
    numbered = re.fullmatch(r"band_?\d+|band_data|None", str(data.name), re.IGNORECASE)
    name = _described(descriptions[0]) if numbered and len(descriptions) == 1 else data.name
    return [(name, data.squeeze("band") if "band" in data.dims else data)]


def _described(description: object) -> str:
    """Take the name from a GeoTIFF band's description.

    >>> _described("B4, central wavelength 665 nm"), _described("NIR narrow")
    ('B4', 'NIR_narrow')
    """
    text = str(description).strip()
    numbered = re.match(r"B\d[\dA]?(?=[\s,(:])", text, re.IGNORECASE)
    return numbered[0] if numbered else text.replace(" ", "_")


def _names_by_context(names: list[str]) -> dict[str, str]:
    """Give the names whose meaning depends on the others beside them."""
    lower = {name.lower() for name in names}
    if landsat := sorted(filter(_LANDSAT.fullmatch, lower)):
        raise CubeError(
            f"The cube has {list_some(landsat)}, so it is Landsat imagery, whose bands are other "
            "wavelengths. Load Sentinel-2 instead."
        )
    if "broadnir" in lower:  # FORCE
        return {"nir": "B8A"}
    if "swir_3" in lower:  # Digital Earth Australia
        return {"swir_2": "B11", "swir_3": "B12"}
    has_narrow = any(standard_name(name)[0] == "B8A" for name in names)
    if "NIR" in names and {"SWIR1", "SWIR2", "REDEDGE1"} & set(names) and not has_narrow:
        raise CubeError(
            "Can't tell which band NIR is. FORCE calls B8A so, and B08 BROADNIR, while other "
            "tools mean B08. Rename it, as .rename(NIR='B8A')."
        )
    return {}

"""Which band is which. The user says, or the file does; their order is never taken as a sign."""

import re
from collections.abc import Sequence
from contextlib import suppress

import xarray as xr

from xchm.errors import CubeError

BAND_SETS = ("red", "green", "blue", "nir"), ("red", "green", "blue"), ("nir", "red", "green")
_NAMES = {
    "other": r"other|re|.*(edge|thermal|lwir|panchro).*",
    "nir": r"n|(.* )?(nir|near ?(infra ?red|ir))( .*)?",
    "red": r"r|(.* )?red( .*)?",
    "green": r"g|(.* )?green( .*)?",
    "blue": r"b|(.* )?blue( .*)?",
    "alpha": r"a|(.* )?(alpha|mask|transparency)( .*)?",
}
HOW = "Name every band in the file's order, as bands=['red', 'green', 'blue', 'nir']."


def _meaning(text: object) -> str | None:
    """
    >>> [_meaning(text) for text in ("Red", "near_infrared", "Red edge", "Band 4", "green (560)")]
    ['red', 'nir', 'other', None, 'green']
    """
    words = " ".join(re.findall("[a-z]+", str(text).lower()))
    return next((name for name, pattern in _NAMES.items() if re.fullmatch(pattern, words)), None)


def name_bands(image: xr.DataArray, given: Sequence[str] | None, name: str) -> list[str | None]:
    """One of `_NAMES` a band, or None where nothing tells."""
    labels = image[image.dims[0]].values.tolist()
    if given is not None:
        names = [_meaning(band or "other") for band in given]
        if isinstance(given, str) or len(names) != len(labels) or None in names:
            raise CubeError(
                f"{name} has {len(labels)} bands, and got the names {given!r}. {HOW} The names "
                f"are {', '.join(_NAMES)}."
            )
    elif all(isinstance(label, str) for label in labels):
        names = [_meaning(label) for label in labels]
    else:
        # Selecting bands leaves the attributes as they were, but keeps each band's number.
        numbers = labels if image.dims[0] in image.coords else [label + 1 for label in labels]
        stated = image.attrs.get("long_name", ())
        sources = [() if isinstance(stated, str) else stated, _interpretations(image)]
        described, colours = (dict(enumerate(map(_meaning, texts), 1)) for texts in sources)
        names = [described.get(number) or colours.get(number) for number in numbers]
    if twice := [band for band in _NAMES if band != "other" and names.count(band) > 1]:
        raise CubeError(f"Two bands of {name} are called {twice[0]}. {HOW}")
    return names


def _interpretations(image: xr.DataArray) -> list[str]:
    import rasterio

    with suppress(KeyError, OSError), rasterio.open(image.encoding["source"]) as file:
        return [colour.name for colour in file.colorinterp]
    return []


def best_set(names: Sequence[Sequence[str | None]], files: Sequence[str]) -> tuple[str, ...]:
    """The most bands that all the images have."""
    for found, file in zip(names, files, strict=True):
        if None in found:
            raise CubeError(f"{file} doesn't say what band {found.index(None) + 1} is. {HOW}")
    for bands in BAND_SETS:
        if all(set(bands) <= set(found) for found in names):
            return bands
    raise CubeError(
        "Every orthophoto needs red, green and blue, or nir, red and green; they have "
        f"{', '.join(map(str, names))}. {HOW}"
    )

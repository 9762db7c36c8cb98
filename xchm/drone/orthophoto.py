"""Open and check an orthophoto, and read it in a model's bands, pixels and brightness."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from xchm.core.files import public_name, user_path
from xchm.core.georeference import require_grid
from xchm.core.grid import Grid, pixel_metres
from xchm.core.parallel import small_gdal_cache
from xchm.core.raster_files import FileMask, file_mask
from xchm.core.validation import SIMULATED
from xchm.core.windows import TILE, Window
from xchm.errors import CubeError
from xchm.imagery.layer_sources import is_lazy_file, layer_tokens, sliceable

_BAND_SETS = ("red", "green", "blue", "nir"), ("red", "green", "blue"), ("nir", "red", "green")
_BAND_PATTERNS = {
    "other": r"other|re|.*(edge|thermal|lwir|panchro).*",
    "nir": r"n|(.* )?(nir|near ?(infra ?red|ir))( .*)?",
    "red": r"r|(.* )?red( .*)?",
    "green": r"g|(.* )?green( .*)?",
    "blue": r"b|(.* )?blue( .*)?",
    "alpha": r"a|(.* )?(alpha|mask|transparency)( .*)?",
}
_FIX = "Name every band in the file's order, as bands=['red', 'green', 'blue', 'nir']."

DIM = 0.25  # Many 16-bit images use less than this share of their range.
_MOST_BRIGHTER = 4  # Two images that differ by this factor have different scales.
_COARSEST = 1.25  # An orthophoto's pixels may be this many times as large as the model's.
_WIDEST_PLOT = 8192  # In the orthophoto's pixels. A map holds a row of half plots in memory.
_SAMPLE_SIDE, _SAMPLE_POSITIONS, _SAMPLES = 32, 24, 12


def open_orthophoto(source: Any, bands: Sequence[str] | None) -> Orthophoto:
    """Open a path or an xarray object, name its bands, and find its scale from a sample."""
    image = _open(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(image, xr.DataArray | xr.Dataset):
        raise CubeError(f"An orthophoto is a path or an xarray object; got {type(image).__name__}.")
    name = public_name(image.encoding.get("source", "the orthophoto"))
    simulated = bool(image.attrs.get(SIMULATED))
    image, grid, _ = require_grid(image, "orthophoto", CubeError)
    mask = file_mask(image, grid)
    if isinstance(image, xr.Dataset):
        image = _stacked(image)
    image = image.squeeze([d for d in image.dims if d not in ("y", "x") and image.sizes[d] == 1])
    if image.ndim != 3 or "time" in image.dims or image.dtype.kind not in "iuf":
        raise CubeError(
            f"An orthophoto has numbers along band, y and x, and this has {dict(image.sizes)}. "
            "Open it with rioxarray.open_rasterio(path)."
        )
    if image.dims[1:] != ("y", "x"):
        image = image.transpose(..., "y", "x")
    tags = image.encoding | image.attrs
    nodata = tags.get("_FillValue", tags.get("nodata"))
    nodata = None if nodata is None or np.isnan(nodata) else float(nodata)
    names = _name_bands(image, bands, name)
    orthophoto = Orthophoto(image.variable, grid, names, name, nodata, simulated, mask)
    stored = np.dtype(tags.get("rasterio_dtype", image.dtype))
    return _with_scale(orthophoto, stored, named=bands is not None)


@dataclass(frozen=True, eq=False, repr=False)
class Orthophoto:
    """An orthophoto in its own pixels.

    ``layer`` is (band, y, x) and north up. ``names`` says what each band is, and ``name`` stands
    for the file in messages. ``full`` is the number that means white.
    """

    layer: xr.Variable
    grid: Grid
    names: Sequence[str | None]
    name: str
    nodata: float | None
    simulated: bool
    mask: FileMask | None = None
    full: float = 1.0
    brightness: float = 0.0  # The 99th percentile of a sample, as a share of ``full``.

    @property
    def metres(self) -> np.ndarray:
        """Return a pixel's height and width on the ground."""
        middle = slice(self.grid.shape[0] // 2, self.grid.shape[0] // 2 + 1)
        return pixel_metres(self.grid[middle, :])[:, 0]

    def token(self) -> Any:
        """Return what identifies the orthophoto to Dask."""
        return layer_tokens([self.layer]), self.grid.bounds, self.names, self.nodata, self.full

    def raw(self, window: Window) -> np.ndarray:
        """Read the stored numbers of all bands in a window."""
        try:
            with small_gdal_cache(64):
                if (source := sliceable(self.layer)) is None:
                    values = self.layer.data[:, *window].compute(scheduler="synchronous")
                else:
                    values = np.asarray(source[:, *window])
                if self.mask:  # Pure black counts as missing.
                    return np.where(self.mask.hidden(self.grid[window]), 0, values)
                return values
        except OSError as error:
            raise CubeError(f"Part of {self.name} can't be read. Copy the file again.") from error

    def decode(self, raw: np.ndarray, bands: Sequence[str]) -> np.ndarray:
        """Convert to shares of ``full``. Transparent, nodata, pure black or white become NaN."""
        values = raw[[self.names.index(band) for band in bands]].astype(np.float32, copy=False)
        if raw.dtype.kind == "f" and self.nodata is not None:
            # One band at the nodata value is a real, saturated pixel, which masking has removed.
            values[np.isnan(values)] = self.nodata
        low, high = values.min(0), values.max(0)
        missing = ~(high > 0) | (low == self.full) | ((low == self.nodata) & (high == low))
        if self.nodata is not None and not 0 <= self.nodata <= self.full:
            missing |= (low == self.nodata) | (high == self.nodata)
        if "alpha" in self.names:
            missing |= ~(raw[self.names.index("alpha")] > 0)
        values = values.clip(min=0, out=values) * np.float32(1 / self.full)
        values[:, missing] = np.nan
        return values


@dataclass(frozen=True, eq=False, repr=False)
class ResampledOrthophoto:
    """An orthophoto in a model's bands, pixel size and brightness.

    ``pixel`` is in metres. ``white`` is the share of the full scale that becomes 1.
    """

    source: Orthophoto
    bands: Sequence[str]
    pixel: float
    white: float

    def __post_init__(self) -> None:
        source = self.source
        if lacking := [band for band in self.bands if band not in source.names]:
            problem = f"The model needs {lacking}, and {source.name} has {source.names}."
            raise CubeError(f"{problem} {_FIX}")
        if self.ratios.min() < 1 / _COARSEST:
            raise CubeError(
                f"The model reads pixels of {self.pixel:.3g} m, and those of {source.name} are "
                f"{source.metres.max():.3g} m. Train on imagery as coarse as this."
            )

    @cached_property
    def ratios(self) -> np.ndarray:
        """Return how many rows and columns of the orthophoto make one pixel of the model."""
        return self.pixel / self.source.metres

    def read(self, corner: Sequence[float], shape: Sequence[int]) -> np.ndarray:
        """Read (band, y, x), with NaN where it is missing. The corner is in the model's pixels.

        Whole pixels are picked and averaged. Interpolation would blur the texture by an amount that
        changes from place to place.
        """
        picks, factors = [], np.maximum(np.rint(self.ratios), 1).astype(int)
        for start, count, ratio, factor in zip(corner, shape, self.ratios, factors, strict=True):
            centres = (start + (np.arange(count * factor) + 0.5) / factor) * ratio
            picks.append(np.floor(centres + 1e-6).astype(int))
        values = np.full((len(self.bands), *map(len, picks)), np.nan, np.float32)
        sizes = zip(picks, self.source.grid.shape, strict=True)
        inside = [slice(*np.searchsorted(pick, [0, size])) for pick, size in sizes]
        rows, columns = (pick[span] for pick, span in zip(picks, inside, strict=True))
        if len(rows) and len(columns):
            window = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
            raw = self.source.raw(window).take(rows - rows[0], 1).take(columns - columns[0], 2)
            values[:, *inside] = self.source.decode(raw, self.bands)
        if factors.max() > 1:
            values = values.reshape(-1, shape[0], factors[0], shape[1], factors[1]).mean((2, 4))
        return values if self.white == 1 else values / np.float32(self.white)

    def tile(self, centre: Sequence[float], side: int) -> np.ndarray:
        """Read the square around a centre."""
        return self.read([axis - side / 2 for axis in centre], (side, side))


def _open(path: str | os.PathLike[str]) -> Any:
    import rioxarray

    try:
        return rioxarray.open_rasterio(user_path(path), cache=False, lock=False)
    except OSError:
        raise CubeError(
            f"Can't open {public_name(path)} as a raster. Check that it exists and that GDAL can "
            "read it."
        ) from None


def _stacked(image: xr.Dataset) -> xr.DataArray:
    """Return a Dataset's one raster, or stack its variables as bands that keep their names."""
    layers = {key: layer for key, layer in image.items() if "x" in layer.dims}
    first = next(iter(layers.values()), xr.DataArray())
    if len(layers) < 2:
        return first
    names = [f"{key} {layer.attrs.get('long_name', '')}" for key, layer in layers.items()]
    if any(is_lazy_file(layer.variable) for layer in layers.values()):
        image = image.chunk(x=2 * TILE, y=2 * TILE)  # Stacking would read it whole.
    bands = image[list(layers)].to_dataarray("band").assign_coords(band=names)
    return bands.assign_attrs(first.encoding | first.attrs)


def _with_scale(orthophoto: Orthophoto, stored: np.dtype, named: bool) -> Orthophoto:
    """Find the number that means white, and the brightness. ``named`` means bands= was given."""
    sample = _sample(orthophoto)
    if "alpha" in orthophoto.names and not named:
        # GDAL calls the fourth band of any 8-bit file alpha, unless it is told otherwise.
        alpha = np.nan_to_num(sample[orthophoto.names.index("alpha")])
        if np.mean((alpha > 0) & (alpha < alpha.max())) > 0.5:
            raise CubeError(f"The alpha band of {orthophoto.name} looks like imagery. {_FIX}")
    colours = sample[[band not in ("alpha", "other") for band in orthophoto.names]]
    top = float(np.nanquantile(colours, 0.99)) if colours.size else 0.0
    full = 1 if top <= 2 else 255 if top <= 255 else 65535
    if stored.kind == "u" and stored.itemsize <= 2 and orthophoto.layer.dtype == stored:
        full = np.iinfo(stored).max
    return replace(orthophoto, full=float(full), brightness=top / full)


def _sample(orthophoto: Orthophoto) -> np.ndarray:
    """Read (band, pixel) from a few windows that hold imagery."""
    lasts = (max(size - _SAMPLE_SIDE, 0) for size in orthophoto.grid.shape)
    axes = (np.unique(np.linspace(0, last, _SAMPLE_POSITIONS, dtype=int)) for last in lasts)
    corners, found = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2), []
    for y, x in np.random.default_rng(0).permutation(corners).tolist():
        raw = orthophoto.raw((slice(y, y + _SAMPLE_SIDE), slice(x, x + _SAMPLE_SIDE)))
        colours = raw[[band != "alpha" for band in orthophoto.names]]
        if (varied := np.fmax.reduce(colours) > np.fmin.reduce(colours)).any():
            found.append(raw[:, varied])
        if len(found) == _SAMPLES:
            break
    if not found:
        raise CubeError(
            f"{orthophoto.name} is blank or grey. Check the file, or the clip that made it."
        )
    return np.concatenate(found, 1).astype(np.float64)


def _name_bands(image: xr.DataArray, given: Sequence[str] | None, name: str) -> list[str | None]:
    """Name each band as a key of `_BAND_PATTERNS`, or as None where nothing says what it is."""
    labels = image[image.dims[0]].values.tolist()
    if given is not None:
        names = [_band_name(band or "other") for band in given]
        if isinstance(given, str) or len(names) != len(labels) or None in names:
            raise CubeError(
                f"{name} has {len(labels)} bands, and got the names {given!r}. {_FIX} The names "
                f"are {', '.join(_BAND_PATTERNS)}."
            )
    elif all(isinstance(label, str) for label in labels):
        names = [_band_name(label) for label in labels]
    else:
        # Selecting bands leaves the attributes as they were, but keeps each band's number.
        numbers = labels if image.dims[0] in image.coords else [label + 1 for label in labels]
        stated = image.attrs.get("long_name", ())
        sources = [() if isinstance(stated, str) else stated, _colour_interpretations(image)]
        described, colours = (dict(enumerate(map(_band_name, texts), 1)) for texts in sources)
        names = [described.get(number) or colours.get(number) for number in numbers]
    if twice := [band for band in _BAND_PATTERNS if band != "other" and names.count(band) > 1]:
        raise CubeError(f"Two bands of {name} are called {twice[0]}. {_FIX}")
    return names


def _band_name(text: object) -> str | None:
    """Recognise a band by its description.

    >>> list(map(_band_name, ["Red", "near_infrared", "Red edge", "Band 4", "green (560)"]))
    ['red', 'nir', 'other', None, 'green']
    """
    words = " ".join(re.findall("[a-z]+", str(text).lower()))
    matches = (name for name, pattern in _BAND_PATTERNS.items() if re.fullmatch(pattern, words))
    return next(matches, None)


def _colour_interpretations(image: xr.DataArray) -> list[str]:
    import rasterio

    with suppress(KeyError, OSError), rasterio.open(image.encoding["source"]) as file:
        return [colour.name for colour in file.colorinterp]
    return []


def common_bands(names: Sequence[Sequence[str | None]], files: Sequence[str]) -> tuple[str, ...]:
    """Choose the largest usable set of bands that all the orthophotos have."""
    for found, file in zip(names, files, strict=True):
        if None in found:
            raise CubeError(f"{file} doesn't say what band {found.index(None) + 1} is. {_FIX}")
    for bands in _BAND_SETS:
        if all(set(bands) <= set(found) for found in names):
            return bands
    raise CubeError(
        "Every orthophoto needs red, green and blue, or nir, red and green; they have "
        f"{', '.join(map(str, names))}. {_FIX}"
    )


def check_plot_size(orthophoto: Orthophoto, metres: float) -> None:
    if (pixels := metres / orthophoto.metres.min()) > _WIDEST_PLOT:
        raise CubeError(
            f"A plot of {metres:g} m is {pixels:,.0f} px wide in {orthophoto.name}, over the "
            f"limit of {_WIDEST_PLOT:,}. Export it with larger pixels."
        )


def check_brightness(orthophoto: Orthophoto, brightness: float, other: str) -> None:
    """Refuse a difference so large that it comes from the scale, as between 12 and 16 bits."""
    if orthophoto.full == 255 and brightness >= DIM:
        return  # Eight bits leave no doubt, and a small area may just be dark.
    if not 1 / _MOST_BRIGHTER < (ratio := orthophoto.brightness / brightness) < _MOST_BRIGHTER:
        raise CubeError(
            f"For its type, the numbers in {orthophoto.name} are {ratio:.2g} times those in "
            f"{other}. Export both with the same scale."
        )

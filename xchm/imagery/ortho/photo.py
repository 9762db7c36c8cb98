"""Open and check an orthophoto, and read windows of it. It may be larger than memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from xchm.errors import CubeError
from xchm.files import public_name, user_path
from xchm.grid import TILE, Grid, Window, located
from xchm.grid.ground import pixel_metres
from xchm.grid.masks import FileMask, file_mask
from xchm.imagery.metadata import SIMULATED
from xchm.imagery.ortho.bands import HOW, name_bands
from xchm.imagery.sources import is_lazy_file, layer_tokens, sliceable
from xchm.sharing import small_gdal_cache

DIM = 0.25  # Many 16-bit images use less of their range than this.
_MOST_BRIGHTER = 4
_WIDEST_PLOT = 8192  # In the photo's pixels. A map holds a row of half plots at once.
_SAMPLE_SIDE, _SAMPLE_PLACES, _SAMPLES = 32, 24, 12


@dataclass(frozen=True, eq=False, repr=False)
class Photo:
    """``layer`` is (band, y, x), north up. ``full`` is the number that means white."""

    layer: xr.Variable
    grid: Grid
    names: Sequence[str | None]
    name: str
    nodata: float | None
    simulated: bool
    mask: FileMask | None = None
    full: float = 1.0
    brightness: float = 0.0  # Of a sample: its 99th percentile, as a share of ``full``.

    @property
    def metres(self) -> np.ndarray:
        """A pixel's height and width on the ground."""
        middle = slice(self.grid.shape[0] // 2, self.grid.shape[0] // 2 + 1)
        return pixel_metres(self.grid[middle, :])[:, 0]

    def token(self) -> Any:
        return layer_tokens([self.layer]), self.grid.bounds, self.names, self.nodata, self.full

    def raw(self, window: Window) -> np.ndarray:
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
        """Shares of ``full``, with NaN where it is transparent, nodata, or pure black or white."""
        values = raw[[self.names.index(band) for band in bands]].astype(np.float32, copy=False)
        if raw.dtype.kind == "f" and self.nodata is not None:
            # One band at the nodata value is a real, saturated pixel, which masking took out.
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


def open_photo(source: Any, bands: Sequence[str] | None) -> Photo:
    image = _open(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(image, xr.DataArray | xr.Dataset):
        raise CubeError(f"An orthophoto is a path or an xarray object; got {type(image).__name__}.")
    name = public_name(image.encoding.get("source", "the orthophoto"))
    simulated = bool(image.attrs.get(SIMULATED))
    image, grid, _ = located(image, "orthophoto", CubeError)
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
    names = name_bands(image, bands, name)
    photo = Photo(image.variable, grid, names, name, nodata, simulated, mask)
    return _with_scale(photo, np.dtype(tags.get("rasterio_dtype", image.dtype)), bands is not None)


def _stacked(image: xr.Dataset) -> xr.DataArray:
    """Its one raster, or its variables as bands that go by their names and descriptions."""
    layers = {key: layer for key, layer in image.items() if "x" in layer.dims}
    first = next(iter(layers.values()), xr.DataArray())
    if len(layers) < 2:
        return first
    names = [f"{key} {layer.attrs.get('long_name', '')}" for key, layer in layers.items()]
    if any(is_lazy_file(layer.variable) for layer in layers.values()):
        image = image.chunk(x=2 * TILE, y=2 * TILE)  # Stacking would read it whole.
    bands = image[list(layers)].to_dataarray("band").assign_coords(band=names)
    return bands.assign_attrs(first.encoding | first.attrs)


def _open(path: str | os.PathLike[str]) -> Any:
    import rioxarray

    try:
        return rioxarray.open_rasterio(user_path(path), cache=False, lock=False)
    except OSError:
        raise CubeError(
            f"Can't open {public_name(path)} as a raster. Check that it exists and that GDAL can "
            "read it."
        ) from None


def _with_scale(photo: Photo, stored: np.dtype, named: bool) -> Photo:
    sample = _sample(photo)
    if "alpha" in photo.names and not named:
        # GDAL calls the fourth band of any 8-bit file alpha, unless it is told otherwise.
        alpha = np.nan_to_num(sample[photo.names.index("alpha")])
        if np.mean((alpha > 0) & (alpha < alpha.max())) > 0.5:
            raise CubeError(f"The alpha band of {photo.name} looks like imagery. {HOW}")
    colours = sample[[band not in ("alpha", "other") for band in photo.names]]
    top = float(np.nanquantile(colours, 0.99)) if colours.size else 0.0
    full = 1 if top <= 2 else 255 if top <= 255 else 65535
    if stored.kind == "u" and stored.itemsize <= 2 and photo.layer.dtype == stored:
        full = np.iinfo(stored).max
    return replace(photo, full=float(full), brightness=top / full)


def _sample(photo: Photo) -> np.ndarray:
    """(band, pixel) from a few windows that hold imagery."""
    axes = (
        np.unique(np.linspace(0, max(n - _SAMPLE_SIDE, 0), _SAMPLE_PLACES, dtype=int))
        for n in photo.grid.shape
    )
    corners, found = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2).tolist(), []
    for place in np.random.default_rng(0).permutation(len(corners)):
        y, x = corners[place]
        raw = photo.raw((slice(y, y + _SAMPLE_SIDE), slice(x, x + _SAMPLE_SIDE)))
        colours = raw[[band != "alpha" for band in photo.names]]
        if (varied := np.fmax.reduce(colours) > np.fmin.reduce(colours)).any():
            found.append(raw[:, varied])
        if len(found) == _SAMPLES:
            break
    if not found:
        raise CubeError(f"{photo.name} is blank or grey. Check the file, or the clip that made it.")
    return np.concatenate(found, 1).astype(np.float64)


def check_plot_size(photo: Photo, metres: float) -> None:
    if (pixels := metres / photo.metres.min()) > _WIDEST_PLOT:
        raise CubeError(
            f"A plot of {metres:g} m is {pixels:,.0f} px wide in {photo.name}, over the limit of "
            f"{_WIDEST_PLOT:,}. Export it with larger pixels."
        )


def check_brightness(photo: Photo, brightness: float, other: str) -> None:
    """So large a difference is one of scale, as between 12 and 16 bits, and not of light."""
    if photo.full == 255 and brightness >= DIM:
        return  # Eight bits leave no doubt, and a small area may just be dark.
    if not 1 / _MOST_BRIGHTER < (ratio := photo.brightness / brightness) < _MOST_BRIGHTER:
        raise CubeError(
            f"For its type, the numbers in {photo.name} are {ratio:.2g} times those in {other}. "
            "Export both with the same scale."
        )

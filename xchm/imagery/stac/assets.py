"""Read one layer of one item, and resample it to a window of the cube's grid."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from xchm.core.files import public_name
from xchm.core.grid import Frame, transformer
from xchm.core.remote import TransferError, redact
from xchm.core.windows import Window, spans, window_shape
from xchm.errors import AssetError, CubeError
from xchm.imagery.sentinel2 import BANDS
from xchm.imagery.stac.access import REFUSALS, Access, is_remote
from xchm.imagery.stac.cog import BandFile, open_band_file
from xchm.imagery.stac.items import Scene
from xchm.imagery.stac.providers import access_advice

Convert = Callable[[np.ndarray], np.ndarray]
Read = Callable[[Window], np.ndarray]

# Between UTM zones, interpolating over 32 px of 10 m is off by under a centimetre.
_CONTROL_STEP = 32
_TIE = 1e-6  # A centre on an edge takes the pixel after it, whatever the rounding.
_STRIP_PIXELS = 2**22


class OutageError(AssetError):
    """The service did not answer. The file may be fine, so no item is skipped for this."""


def read_band(
    access: Access,
    scene: Scene,
    band: str,
    frame: Frame,
    window: Window,
    steps: tuple[Convert, Convert],
) -> np.ndarray:
    """Read a band as float32, with NaN where it is missing.

    ``steps`` are two functions, which decode the numbers and then scale them. A coarse band goes
    through both before it is upsampled, while it still has few pixels.
    """
    decode, scale = steps

    def action(raster: BandFile) -> np.ndarray:
        read, place = _reader(raster, scene, band), (raster.frame, frame, window)
        if (factor := round(frame.pixel_width / raster.frame.pixel_width)) > 1:
            return scale(average(lambda part: decode(read(part)), *place, factor))
        return nearest(lambda part: scale(decode(read(part))), *place, np.nan)

    return with_raster(access, scene, band, action)


def read_numbers(
    access: Access, scene: Scene, layer: str, frame: Frame, window: Window
) -> np.ndarray:
    """Read the file's own numbers, with `missing_value` where it has none."""

    def action(raster: BandFile) -> np.ndarray:
        read = _reader(raster, scene, layer)
        return nearest(read, raster.frame, frame, window, missing_value(layer))

    return with_raster(access, scene, layer, action)


def with_raster[T](access: Access, scene: Scene, layer: str, action: Callable[[BandFile], T]) -> T:
    """Call ``action`` on a layer's file. Any error names the file, and contains no token."""
    href = scene.hrefs[layer]
    try:
        return action(open_band_file(access, href, scene.crs, scene.frames.get(layer)))
    except MemoryError:
        raise
    except CubeError as error:
        raise CubeError(
            f"In item {scene.id}, {str(error).partition(': ')[0]}, so its files are not coded as "
            "its metadata says. Correct its processing baseline, or leave it out with skip=."
        ) from None
    except Exception as error:
        cause = redact(error) or type(error).__name__
        fault = error if isinstance(error, TransferError) else TransferError(cause)
    problem = f"Can't read {layer} of item {scene.id} at {public_name(href)} ({cause})."
    if fault.transient and fault.status not in REFUSALS and is_remote(href):
        raise OutageError(f"{problem} The service is out of reach or busy. Try again later.")
    if is_remote(href) and (fault.status in REFUSALS or re.search("Permission|Credentials", cause)):
        problem += f" {access_advice(href)}"
    raise AssetError(
        f"{problem} To do without the item, open the cube with skip=[{scene.id!r}], or with "
        "skip='unreadable' for all such items. The output records that."
    )


def missing_value(layer: str) -> int:
    """Give the number that marks a missing pixel in the files, and in the cube's cloud layers."""
    return 0 if layer in BANDS or layer == "SCL" else 255


def layer_dtype(layer: str) -> np.dtype:
    return np.dtype(np.float32 if layer in BANDS else np.uint16 if layer == "QA60" else np.uint8)


def _reader(raster: BandFile, scene: Scene, layer: str) -> Read:
    """Give a function that reads the file, and replaces its nodata by `missing_value`."""
    fill = missing_value(layer)
    declared = [n for n in (raster.nodata, scene.nodata.get(layer)) if n and n != fill]

    def read(window: Window) -> np.ndarray:
        values = raster.read(window)
        return np.where(np.isin(values, declared), fill, values) if declared else values

    return read


def nearest(read: Read, source: Frame, target: Frame, window: Window, fill: float) -> np.ndarray:
    """Resample by nearest neighbour. Pixels outside the file get ``fill``."""
    if source.crs != target.crs:
        return _warp(read, source, target, window, fill)
    indices = source.locate(*target.centres(*(np.arange(s.start, s.stop) for s in window)))
    rows, columns = (np.floor(axis + _TIE).astype(np.intp) for axis in indices)
    axes = zip((rows, columns), source.shape, strict=True)
    inside = [slice(*np.searchsorted(axis, (0, size))) for axis, size in axes]
    shape = len(rows), len(columns)
    rows, columns = rows[inside[0]], columns[inside[1]]
    if not (rows.size and columns.size):
        return _blank(shape, fill)
    values = read((slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))
    if source.pixel_width != target.pixel_width:
        values = values.take(columns - columns[0], 1, mode="clip")
    if source.pixel_height != target.pixel_height:
        values = values.take(rows - rows[0], 0, mode="clip")
    if values.shape == shape:
        return values
    padded = np.full(shape, fill, values.dtype)
    padded[*inside] = values
    return padded


def _blank(shape: tuple[int, int], fill: float) -> np.ndarray:
    return np.full(shape, fill, np.float32 if np.isnan(fill) else np.uint8)


def average(read: Read, source: Frame, target: Frame, window: Window, factor: int) -> np.ndarray:
    """Resample by the mean of the valid values at ``factor``² points, rounded to a whole number."""
    fine = target.refined(factor)
    height, width = window_shape(window)
    columns = slice(window[1].start * factor, window[1].stop * factor)
    strips = []
    for strip in spans(height, max(_STRIP_PIXELS // (width * factor**2), 1)):
        rows = slice(*((window[0].start + edge) * factor for edge in (strip.start, strip.stop)))
        values = nearest(read, source, fine, (rows, columns), np.nan)
        values = values.reshape(-1, factor, width, factor)
        sums, counts = np.nansum(values, 1).sum(2), np.isfinite(values).sum(1).sum(2)
        strips.append(np.rint(sums / np.where(counts, counts, np.nan)).astype(np.float32))
    return np.concatenate(strips)


def _warp(read: Read, source: Frame, target: Frame, window: Window, fill: float) -> np.ndarray:
    """Resample by nearest neighbour from another CRS, interpolating between control points."""
    first = [span.start // _CONTROL_STEP for span in window]
    last = [(span.stop - 1) // _CONTROL_STEP + 1 for span in window]
    rows, columns = source.locate(*_control_points(target, source.crs, *first, *last))
    shape = window_shape(window)
    under = [
        slice(int(np.clip(axis.min(), 0, size)), int(np.clip(axis.max() + 2, 0, size)))
        for axis, size in zip((rows, columns), source.shape, strict=True)
    ]
    if any(span.start == span.stop for span in under):
        return _blank(shape, fill)
    values = np.ascontiguousarray(read((under[0], under[1])))
    warped = np.full(shape, fill, values.dtype)
    corner = under[0].start, under[1].start
    top, left = (span.start % _CONTROL_STEP for span in window)
    _compiled_gather()(values, corner, rows, columns, top, left, warped)
    return warped


@lru_cache(64)
def _control_points(target: Frame, crs: str, top: int, left: int, bottom: int, right: int) -> Any:
    """Give every 32nd pixel centre of the cube, counted from its corner, in the file's CRS."""
    rows, columns = np.mgrid[top : bottom + 1, left : right + 1] * _CONTROL_STEP
    return transformer(target.crs, crs).transform(*target.centres(rows, columns))


@cache
def _compiled_gather() -> Callable[..., None]:
    from xchm.core.jit import kernel

    return kernel(_gather)


def _gather(
    values: np.ndarray,
    corner: tuple[int, int],
    rows: np.ndarray,
    columns: np.ndarray,
    top: int,
    left: int,
    warped: np.ndarray,
) -> None:
    """Fill ``warped`` from ``values``. ``rows`` and ``columns`` locate the control points."""
    for y in range(warped.shape[0]):
        i, down = (y + top) // _CONTROL_STEP, (y + top) % _CONTROL_STEP / _CONTROL_STEP
        along = rows[i] + down * (rows[i + 1] - rows[i]) + _TIE
        across = columns[i] + down * (columns[i + 1] - columns[i]) + _TIE
        for x in range(warped.shape[1]):
            j, right = (x + left) // _CONTROL_STEP, (x + left) % _CONTROL_STEP / _CONTROL_STEP
            row = along[j] + right * (along[j + 1] - along[j])
            column = across[j] + right * (across[j + 1] - across[j])
            if row >= corner[0] and column >= corner[1]:
                r, c = int(row) - corner[0], int(column) - corner[1]
                if r < values.shape[0] and c < values.shape[1]:
                    warped[y, x] = values[r, c]

"""One layer of one item, on a window of a grid."""

import re
from collections.abc import Callable

import numpy as np

from xchm.errors import AssetError, CubeError
from xchm.files import public_name
from xchm.grid import Frame, Window
from xchm.imagery.bands import BANDS
from xchm.imagery.stac import resample
from xchm.imagery.stac.access import REFUSALS, Access, is_remote
from xchm.imagery.stac.providers import access_advice
from xchm.imagery.stac.rasters import Raster, open_raster
from xchm.imagery.stac.scenes import Scene
from xchm.logs import redact
from xchm.transfer import TransferError

Convert = Callable[[np.ndarray], np.ndarray]


class OutageError(AssetError):
    """The service did not answer. That says nothing of the file, so no item is skipped for it."""


def with_raster[T](access: Access, scene: Scene, layer: str, action: Callable[[Raster], T]) -> T:
    """Whatever goes wrong with a file, the error names it and holds no token."""
    href = scene.hrefs[layer]
    try:
        return action(open_raster(access, href, scene.crs, scene.frames.get(layer)))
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
    if fault.passing and fault.status not in REFUSALS and is_remote(href):
        raise OutageError(f"{problem} The service is out of reach or busy. Try again later.")
    if is_remote(href) and (fault.status in REFUSALS or re.search("Permission|Credentials", cause)):
        problem += f" {access_advice(href)}"
    raise AssetError(
        f"{problem} To do without the item, open the cube with skip=[{scene.id!r}], or with "
        "skip='unreadable' for all such items. The output records that."
    )


def missing_value(layer: str) -> int:
    """In the files, and in the cube's cloud layers."""
    return 0 if layer in BANDS or layer == "SCL" else 255


def layer_dtype(layer: str) -> np.dtype:
    return np.dtype(np.float32 if layer in BANDS else np.uint16 if layer == "QA60" else np.uint8)


def read_numbers(
    access: Access, scene: Scene, layer: str, frame: Frame, window: Window
) -> np.ndarray:
    """The file's own numbers, with `missing_value` where it has none."""

    def action(raster: Raster) -> np.ndarray:
        read = _reader(raster, scene, layer)
        return resample.nearest(read, raster.frame, frame, window, missing_value(layer))

    return with_raster(access, scene, layer, action)


def read_band(
    access: Access,
    scene: Scene,
    band: str,
    frame: Frame,
    window: Window,
    steps: tuple[Convert, Convert],
) -> np.ndarray:
    """``steps`` decode the numbers and scale them. A coarse band takes both before it is spread."""
    decode, scale = steps

    def action(raster: Raster) -> np.ndarray:
        read, place = _reader(raster, scene, band), (raster.frame, frame, window)
        if (factor := round(frame.pixel_width / raster.frame.pixel_width)) > 1:
            return scale(resample.average(lambda part: decode(read(part)), *place, factor))
        return resample.nearest(lambda part: scale(decode(read(part))), *place, np.nan)

    return with_raster(access, scene, band, action)


def _reader(raster: Raster, scene: Scene, layer: str) -> resample.Read:
    fill = missing_value(layer)
    declared = [n for n in (raster.nodata, scene.nodata.get(layer)) if n and n != fill]

    def read(window: Window) -> np.ndarray:
        values = raster.read(window)
        return np.where(np.isin(values, declared), fill, values) if declared else values

    return read

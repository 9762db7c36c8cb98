"""Stream a LAS or LAZ file's points."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xchm.errors import LabelError
from xchm.grid import Bounds
from xchm.reference.reading import Reading
from xchm.reference.units import Gauge, metres_only, vertical_units

_CHUNK = 1_000_000
# The classes of the LAS specification.
GROUND, BUILDING = (2, 9), 6  # Water counts as ground.
_NOISE = 7, 18
_VERTICAL_CRS_KEY, _VERTICAL_UNITS_KEY = 4096, 4099
_UNIT_CODES = {9001: "m", 9002: "ft", 9003: "US survey foot"}


class Returns(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    kind: np.ndarray


@dataclass(frozen=True, eq=False)
class Cloud:
    """Without a ``crs``, it is taken to be in the cube's."""

    source: Any
    crs: Any
    bounds: Bounds
    count: int
    metres_up: float

    def chunks(self) -> Iterator[Returns]:
        """Elevations are in metres. Noise and withheld points are left out."""
        seen = 0
        with _opened(self.source) as file:
            whole = not hasattr(file, "chunk_iterator")
            for points in [file.points] if whole else file.chunk_iterator(_CHUNK):
                seen += len(points)
                kind = np.asarray(points.classification)
                kept = ~np.isin(kind, _NOISE) & (np.asarray(points.withheld) == 0)
                x, y, z = (np.asarray(axis)[kept] for axis in (points.x, points.y, points.z))
                yield Returns(x, y, z * self.metres_up, kind[kept])
            if seen < self.count:
                raise ValueError(f"it ends after {seen:,} of {self.count:,} points")


def open_cloud(source: Any, reading: Reading) -> Cloud:
    if reading.target != "height":
        raise LabelError(f"A point cloud gives heights, not {reading.target}. Leave target= out.")
    with _opened(source) as file:
        header = file.header
        if not hasattr(file, "chunk_iterator"):  # Points in memory may have outgrown their header.
            header = copy.deepcopy(header)
            header.update(file.points)
        crs = reading.crs_or(None) or header.parse_crs()
    declared = vertical_units(crs) or _keyed_units(header)
    if declared is None and crs and crs.is_projected and not metres_only(crs):
        declared = None if reading.units else crs.axis_info[0].unit_name
    bounds = (*header.mins[:2].tolist(), *header.maxs[:2].tolist())
    return Cloud(source, crs, bounds, header.point_count, Gauge.of(declared, reading).factor)


@contextmanager
def _opened(source: Any) -> Iterator[Any]:
    import laspy

    try:
        if isinstance(source, str):
            with laspy.open(source) as file:
                yield file
        else:
            yield source
    except LabelError:
        raise
    except (OSError, ValueError, RuntimeError, laspy.LaspyException) as error:
        raise LabelError(
            f"Can't read {source} as LAS or LAZ ({error}). Check the path, or copy the file again."
        ) from None


def _keyed_units(header: Any) -> str | None:
    """Before LAS 1.4, the vertical unit is a GeoTIFF key."""
    from pyproj import CRS

    records = header.vlrs.get("GeoKeyDirectoryVlr")
    keys = {key.id: key.value_offset for record in records for key in record.geo_keys}
    if units := _UNIT_CODES.get(keys.get(_VERTICAL_UNITS_KEY, 0)):
        return units
    code = keys.get(_VERTICAL_CRS_KEY, 0)
    # Lower codes are GeoTIFF's own, and name a datum without a unit.
    return vertical_units(CRS.from_epsg(code)) if 5200 <= code < 32767 else None

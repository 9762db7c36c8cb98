"""Open LAS and LAZ files, find their CRS and vertical units, and stream their points."""

import copy
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from xchm.core.files import open_file, public_name
from xchm.core.georeference import named_crs
from xchm.core.grid import Bounds
from xchm.core.remote import redact
from xchm.errors import LabelError, list_some, warn
from xchm.reference.labels import LabelOptions
from xchm.reference.quantities import UnitConverter, metres_only, vertical_units

_CHUNK = 1_000_000
# The classes of the LAS specification.
GROUND = 2, 9  # Water counts as ground.
BUILT = 6, 17, 67  # Buildings and bridges, and other structures in France's LiDAR HD.
# Noise, wires, pylons and gantries, and LiDAR HD's masts, artefacts and virtual points.
_NOT_SURFACE = 7, 18, 13, 14, 15, 16, 19, 64, 65, 66
_UNCLASSIFIED, _FIRST_MODERN_FORMAT = 1, 6
_ONCE_RESERVED = 13, 14, 15, 16, 17, 19
_POINTS_PER_CELL = 30
_USER_DEFINED = 32767
_NEARBY = 1e5  # How far from its neighbours a tile may lie to take their CRS, in that CRS's units.
_WKT, _GEO_KEYS, _GEO_NUMBERS, _GEO_TEXTS = 2112, 34735, 34736, 34737  # Records in the header.
_VERTICAL_CRS_KEY, _VERTICAL_UNITS_KEY = 4096, 4099
_UNIT_CODES = {9001: "m", 9002: "ft", 9003: "US survey foot"}


def open_point_clouds(sources: Sequence[Any], options: LabelOptions) -> list[PointCloud]:
    """Read the files' headers. A tile without a usable CRS takes that of the tiles around it."""
    if not options.is_height:
        raise LabelError(f"A point cloud gives heights, not {options.target}. Leave target= out.")
    headers = [_header(source) for source in sources]
    stated = [options.crs_or(None) or _stated_crs(header) for header in headers]
    known = [i for i, crs in enumerate(stated) if crs]
    unknown = [i for i, crs in enumerate(stated) if not crs and headers[i].point_count]
    names = list_some(_name(sources[i]) for i in unknown)
    advice = f"There is no readable CRS in {names}. Pass it, as crs='EPSG:2154'."
    if known and unknown:
        crs, corners = stated[known[0]], np.array([headers[i].mins[:2] for i in known])
        gaps = [np.abs(corners - headers[i].mins[:2]).max(1).min() for i in unknown]
        if max(gaps) > _NEARBY or any(stated[i] != crs for i in known):
            raise LabelError(advice)
        warn(f"There is no readable CRS in {names}. xchm uses that of the other tiles, {crs.name}.")
        stated = [crs] * len(stated)
    elif any(_projection_records(headers[i]) for i in unknown):
        raise LabelError(advice)
    key_units = {_geo_key_units(headers[i]) for i in known}
    shared_units = key_units.pop() if len(key_units) == 1 else None
    return [
        _point_cloud(source, header, crs, _geo_key_units(header) or shared_units, options)
        for source, header, crs in zip(sources, headers, stated, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class PointCloud:
    """One file or laspy object. Without a ``crs``, it is taken to be in the cube's."""

    source: Any
    crs: Any
    bounds: Bounds
    count: int
    metres_per_z: float

    @property
    def name(self) -> str:
        return _name(self.source)

    def chunks(self) -> Iterator[Returns]:
        """Yield the points with elevations in metres, without noise, wires and withheld points."""
        seen = 0
        with _opened(self.source) as file:
            whole = not hasattr(file, "chunk_iterator")
            for points in [file.points] if whole else file.chunk_iterator(_CHUNK):
                seen += len(points)
                x, y, z = map(np.asarray, (points.x, points.y, points.z))
                kind = np.array(points.classification)
                if points.point_format.id < _FIRST_MODERN_FORMAT:
                    kind[_in_local_classes(x, y, kind)] = _UNCLASSIFIED
                kept = ~np.isin(kind, _NOT_SURFACE) & (np.asarray(points.withheld) == 0)
                yield Returns(x[kept], y[kept], z[kept] * self.metres_per_z, kind[kept])
            if seen < self.count:
                raise ValueError(f"it ends after {seen:,} of {self.count:,} points")


class Returns(NamedTuple):
    """Laser returns. ``kind`` is the class of each in the LAS specification."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    kind: np.ndarray


def _in_local_classes(x: np.ndarray, y: np.ndarray, kind: np.ndarray) -> np.ndarray:
    """Mark the points in classes that an old survey used for vegetation.

    Before LAS 1.4, these classes had no fixed meaning. Wires, pylons and bridges cover little
    ground, so a class that covers most of the ground cannot be one of them.
    """
    counts = np.bincount(kind, minlength=32)
    present = [number for number in _ONCE_RESERVED if counts[number]]
    if not present or counts[present].sum() == len(kind):
        return np.zeros(len(kind), bool)
    side = np.sqrt(np.ptp(x) * np.ptp(y) * _POINTS_PER_CELL / len(kind)) or 1.0
    cells = ((x - x.min()) // side) * 2**26 + (y - y.min()) // side
    half = len(np.unique(cells)) / 2
    return np.isin(kind, [n for n in present if len(np.unique(cells[kind == n])) > half])


def _point_cloud(
    source: Any, header: Any, crs: Any, key_units: str | None, options: LabelOptions
) -> PointCloud:
    declared = vertical_units(crs) or key_units
    if declared is None and crs and crs.is_projected and not metres_only(crs):
        declared = None if options.units else crs.axis_info[0].unit_name
    bounds = (*header.mins[:2].tolist(), *header.maxs[:2].tolist())
    metres_per_z = UnitConverter.of(declared, options).factor
    return PointCloud(source, crs, bounds, header.point_count, metres_per_z)


def _header(source: Any) -> Any:
    with _opened(source) as file:
        header = file.header
        if not hasattr(file, "chunk_iterator"):  # Points in memory may have outgrown their header.
            header = copy.deepcopy(header)
            header.update(file.points)
    return header


@contextmanager
def _opened(source: Any) -> Iterator[Any]:
    """Open a path, or pass an open object through. A damaged file raises a `LabelError`."""
    import laspy

    try:
        if isinstance(source, str):
            with open_file(source) as stream, laspy.open(stream, closefd=False) as file:
                yield file
        else:
            yield source
    except LabelError:
        raise
    except (OSError, ValueError, RuntimeError, BadZipFile, laspy.LaspyException) as error:
        raise LabelError(
            f"Can't read {_name(source)} as LAS or LAZ ({redact(error)}). Check the path, or copy "
            "the file again."
        ) from None


def _name(source: Any) -> str:
    return public_name(source) if isinstance(source, str) else "the open point cloud"


def _stated_crs(header: Any) -> Any:
    """Return the file's CRS, or None if it states none that fits its coordinates."""
    from pyproj.exceptions import CRSError

    def usable(crs: Any) -> Any:
        crs = crs and named_crs(crs)
        in_degrees = np.abs([header.mins[:2], header.maxs[:2]]).max() <= 360
        return crs if crs and (crs.is_projected or (crs.is_geographic and in_degrees)) else None

    with suppress(CRSError):
        if crs := usable(header.parse_crs()):
            return crs
    return usable(_crs_from_geo_keys(_projection_records(header)))


def _crs_from_geo_keys(records: dict[int, bytes]) -> Any:
    """Read a CRS that has no EPSG code, which laspy cannot do.

    The records are the tags of a GeoTIFF, so they are put into a tiny one for GDAL to read.
    """
    import rasterio
    import tifffile
    from pyproj import CRS

    if _GEO_KEYS not in records:
        return None
    # GDAL wants a pixel size and an origin too.
    tags: list[Any] = [(33550, "d", 3, (2, 2, 0)), (33922, "d", 6, (0, 0, 0, 1, 1, 0))]
    for number, kind in (_GEO_KEYS, "H"), (_GEO_NUMBERS, "d"):
        content = records.get(number, b"")
        values = np.frombuffer(content, f"<{kind}", len(content) // np.dtype(kind).itemsize)
        if len(values):
            tags.append((number, kind, len(values), values.tolist()))
    if records.get(_GEO_TEXTS):
        tags.append((_GEO_TEXTS, "s", 0, records[_GEO_TEXTS]))
    tifffile.imwrite(image := io.BytesIO(), np.zeros((1, 1), np.uint8), extratags=tags)
    with rasterio.open(io.BytesIO(image.getvalue())) as file:
        return CRS(file.crs.to_wkt()) if file.crs else None


def _projection_records(header: Any) -> dict[int, bytes]:
    """Return the header's CRS records by number, if they describe a horizontal CRS."""
    records = {
        record.record_id: bytes(record.record_data_bytes())
        for record in [*header.vlrs, *(header.evlrs or ())]
        if record.user_id == "LASF_Projection"
    }
    has_wkt = records.get(_WKT, b"").strip(b"\0 '\"")
    has_keys = any(2048 <= key < _VERTICAL_CRS_KEY for key in _geo_keys(header))
    return records if has_wkt or has_keys else {}


def _geo_keys(header: Any) -> dict[int, int]:
    records = header.vlrs.get("GeoKeyDirectoryVlr")
    return {key.id: key.value_offset for record in records for key in record.geo_keys}


def _geo_key_units(header: Any) -> str | None:
    """Read the vertical unit from the GeoTIFF keys, where files before LAS 1.4 keep it."""
    from pyproj import CRS

    keys = _geo_keys(header)
    if units := _UNIT_CODES.get(keys.get(_VERTICAL_UNITS_KEY, 0)):
        return units
    code = keys.get(_VERTICAL_CRS_KEY, 0)
    # Lower codes are GeoTIFF's own, and name a datum without a unit.
    return vertical_units(CRS.from_epsg(code)) if 5200 <= code < _USER_DEFINED else None

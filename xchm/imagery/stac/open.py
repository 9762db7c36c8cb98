"""`open_stac`: search for Sentinel-2 items, and open them as a lazy cube."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import xarray as xr

from xchm.core.display import notice
from xchm.core.files import public_name
from xchm.core.geometry import read_area
from xchm.core.grid import Frame
from xchm.core.remote import TransferError
from xchm.core.validation import SIMULATED
from xchm.errors import XchmError, warn
from xchm.imagery.cube import infer_level
from xchm.imagery.prepare import prepared_dataset
from xchm.imagery.stac import providers
from xchm.imagery.stac.access import Access
from xchm.options import OPTIONS

_CHUNK = 1024


def open_stac(
    source: Any,
    *,
    collection: str | None = None,
    bbox: Sequence[float] | None = None,
    geometry: Any = None,
    datetime: Any = None,
    bands: Sequence[str] | None = None,
    crs: Any = None,
    resolution: float | None = None,
    chunks: int | tuple[int, int] | Mapping[str, int] | None = None,
    offset: int | None = None,
    level: str | None = None,
    ids: str | os.PathLike[str] | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    sign: Callable[[str], str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Search for Sentinel-2 items, and open them as a lazy prepared cube.

    An item is left out if it lacks a band, if one of its files is gone, or if its offset can't be
    found. You get a warning, and the cube and its maps list such items. If over 5% of the items
    are left out for one cause, the call fails, unless ``skip`` allows it.

    Parameters
    ----------
    source : str, path, pystac object, dict or iterable of these
        Name a provider: "earth-search", "planetary-computer" or "cdse". Or give the URL or path of
        an API, a catalogue or a folder of items. You can also give the items themselves, as pystac
        objects or dicts, or give SAFE products, zipped or not, or a folder of them.
    collection : str, default None
        This collection is searched. By default it is "sentinel-2-l2a". Earth Search also has
        "c1-l2a" and "l1c", and "cdse" has "l1c".
    bbox : sequence of float, default None
        Give the west, south, east and north edges in degrees. Across the antimeridian, west is
        greater than east. A provider needs ``bbox`` or ``geometry``.
    geometry : str, path, GeoDataFrame, dict or shapely geometry, default None
        Give the area as a vector file or a GeoDataFrame, or as GeoJSON or a shapely geometry in
        degrees. Pixels outside its polygons are missing, and are not read.
    datetime : str or pair of dates, default None
        Give the period, such as "2023", "2023-06" or "2023-04-15/2023-10-15". A provider needs it.
    bands : sequence of str, default None
        The cube gets these bands. By default it gets every band, and SCL. ``predict`` reads only
        the bands that its model uses.
    crs : str, int or pyproj.CRS, default None
        The cube gets this CRS, which must be in metres. By default it keeps the items' own. If
        they lie in several UTM zones, it takes the zone of the area's centre.
    resolution : float, default None
        The pixels get this size in metres. By default they have the size of the finest band.
    chunks : int, pair of int or dict, default None
        The cube's Dask chunks get this size. By default they are 1024 px wide and high.
        ``predict`` ignores the chunks if the cube is unedited.
    offset : {0, 1000}, default None
        This digital number is subtracted in the items whose metadata and pixels don't show it.
    level : {"L1C", "L2A"}, default None
        Give the product level if the items don't state it.
    ids : iterable of str, str or path, default None
        Only the items with these ids are kept. A single string or path names a text file of ids.
    skip : str or iterable of str, default ()
        These items are left out, however many they are. Give their ids, or "unreadable" (a band
        is not listed, or a file is gone, refused or damaged), or "ambiguous" (the offset can't be
        found).
    sign : callable, default None
        This function takes the address of a file and returns a signed address. The workers call
        it for each request. Planetary Computer needs no such function.
    storage_options : dict, default None
        These options go to fsspec, if the files are in an object store.

    Returns
    -------
    xarray.Dataset
        The cube is like the result of `prepare`, with reflectance as (time, y, x). It is on Dask,
        so its pixels are read only when they are needed.

    Examples
    --------
    >>> items = xchm.sample.write_items(cube, "imagery")
    >>> ds = xchm.open_stac("imagery", datetime="2023-01/2023-06", bands=["red", "nir"])
    >>> list(ds), ds.sizes["time"]
    (['B04', 'B08'], 2)
    """
    from xchm.imagery.stac.assemble import build_archive, check_extent, lazy_layer
    from xchm.imagery.stac.search import Query, read_dates
    from xchm.imagery.stac.selection import list_causes, select, skipped_warning

    area, dates = read_area(bbox, geometry), read_dates(datetime)
    sizes = _chunk_sizes(chunks)
    check_extent(area, resolution)
    options = dict(storage_options or {})
    if preset := providers.provider_name(source):
        collection = providers.preset_collection(preset, collection, options)
        if area is None or not any(dates):
            raise XchmError(f"A search of {preset} needs datetime=, and bbox= or geometry=.")
        source = providers.PROVIDERS[preset].url
    cache = int(OPTIONS["download_cache"])
    access = Access(sign, options, OPTIONS["attempts"], OPTIONS["timeout"], cache)
    query = Query(collection, area, dates, _read_ids(ids, access), access)
    skip = {skip} if isinstance(skip, str) else set(skip or ())

    selection = select(query, source, bands, skip, offset)
    metadata = [scene.metadata for scene in selection.used]
    facts = {
        "processing_level": infer_level(level, metadata, {}, selection.layers),
        SIMULATED: int(any(meta.simulated for meta in metadata)),
        "stac_source": public_name(source) if isinstance(source, str | os.PathLike) else None,
        "stac_collection": collection,
        "stac_items": " ".join(scene.id for scene in selection.scenes),
        "skipped_items": " ".join(sorted(selection.skipped)),
        "skipped_causes": list_causes(selection.skipped),
    }
    archive, acquisitions = build_archive(selection, query, crs, resolution)
    layers = {name: lazy_layer(archive, name, sizes) for name in selection.layers}
    cube = prepared_dataset(layers, acquisitions, archive.frame.grid(), facts)
    _announce(cube, archive.frame, len(selection.scenes), len(selection.skipped))
    if selection.unasked:
        warn(skipped_warning(selection))
    return cube


def _chunk_sizes(chunks: Any) -> tuple[int, ...]:
    """Give the chunk sizes of time, y and x. As in xarray, -1 means the whole axis."""
    if isinstance(chunks, Mapping):
        given = dict(chunks)
    else:
        given = dict(zip("yx", chunks if isinstance(chunks, tuple) else [chunks] * 2, strict=False))
    sizes = {"time": 1, "y": _CHUNK, "x": _CHUNK}
    sizes |= {axis: size for axis, size in given.items() if size is not None}
    are_valid = all(isinstance(n, Integral) and (int(n) > 0 or n == -1) for n in sizes.values())
    if len(sizes) > 3 or not are_valid:
        raise XchmError(f"chunks= takes a number of pixels, or one for 'y' and 'x'; got {chunks}.")
    return tuple(map(int, sizes.values()))


def _read_ids(ids: Any, access: Access) -> frozenset[str] | None:
    if isinstance(ids, str | os.PathLike):
        try:
            ids = access.whole(os.fspath(ids)).decode("utf-8-sig").split()
        except (TransferError, UnicodeError) as error:
            raise XchmError(
                f"Can't read {public_name(ids)} ({error}). ids= takes a list, or a UTF-8 file."
            ) from None
    return None if ids is None else frozenset(ids)


def _announce(cube: xr.Dataset, frame: Frame, items: int, skipped: int) -> None:
    days, (rows, columns) = cube["time"].values.astype("datetime64[D]"), frame.shape
    note = f" ({skipped} skipped)" if skipped else ""
    notice(
        f"Found {len(days)} dates from {days[0]} to {days[-1]} in {items:,} items{note}. "
        f"The grid is {rows:,} by {columns:,} px of {frame.pixel_width:g} m in {frame.crs[:40]}."
    )

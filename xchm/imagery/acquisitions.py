"""Read the STAC metadata of each time step, and group the time steps into acquisitions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xchm.core.parallel import on_cluster
from xchm.core.validation import SIMULATED, SIMULATED_ITEM
from xchm.errors import CubeError
from xchm.imagery.sentinel2 import BANDS, standard_name

OFFSET = 1000  # Added to the digital numbers since processing baseline 04.00.

# The STAC properties that may hold each fact. The first that is present counts.
_FIELDS = {
    "id": ("id",),
    "uri": ("s2:product_uri", "sentinel2:product_uri", "sentinel:product_id"),
    "baseline": (
        "s2:processing_baseline",
        "sentinel2:processing_baseline",
        "sentinel:processing_baseline",
        "processing:version",
    ),
    "removed": ("earthsearch:boa_offset_applied", "sentinel:boa_offset_applied"),
    "datatake": ("s2:datatake_id", "sentinel2:datatake_id", "eopf:datatake_id"),
    "product": ("s2:product_type", "sentinel2:product_type", "product:type"),
    "generated": ("s2:generation_time", "sentinel2:generation_time", "processing:datetime"),
    "cloud_cover": ("eo:cloud_cover",),
    "simulated": (SIMULATED, SIMULATED_ITEM),
    "platform": ("platform", "constellation", "mission", "SPACECRAFT_ID", "SPACECRAFT_NAME"),
}
_EARTH_SEARCH_L2A = re.compile(r"S2\w_\d{1,2}[A-Z]{3}_\d{8}_\d+_L2A")
_EARTH_SEARCH_C1 = re.compile(r"S2\w_T\d\d[A-Z]{3}_\d{8}T\d{6}_L2A")
# The days on which Earth Search's sentinel-2-l2a left the offset in. See docs/imagery.md.
_OFFSET_LEFT_IN = np.datetime64("2022-01-25"), np.datetime64("2022-02-28")
_OTHER_PLATFORMS = re.compile(
    r"landsat|modis|terra|aqua|viirs|suomi|planet|rapideye|spot|pleiades|worldview|cbers|"
    r"sentinel.?3|L[CEOTM]0?\d_|L[CET]\d{14}|HLS\.L30",
    re.IGNORECASE,
)

# Neighbouring tiles are seconds apart, and the acquisitions of two satellites ten minutes or more.
_GAP = np.timedelta64(5, "m")
_DATATAKE_GAP = np.timedelta64(1, "h")


@dataclass(frozen=True)
class Acquisition:
    """One overflight of a satellite, which may have several tiles or processing versions.

    ``steps`` index the cube's time axis. The first step lies on top, and the others fill its gaps.
    """

    time: np.datetime64
    steps: tuple[int, ...]
    cloud_cover: float


@dataclass(frozen=True)
class ItemMetadata:
    """What the properties of one STAC item say about its imagery.

    ``offset`` is the offset that its files really have, or None if that is unknown. ``declared`` is
    the offset that its assets claim. ``false_flag`` marks an item of Earth Search whose
    ``boa_offset_applied`` is false.
    """

    id: str
    level: str | None
    baseline: float | None
    offset: int | None
    declared: int | None
    datatake: str
    generated: str
    cloud_cover: float
    simulated: bool
    false_flag: bool

    def usual_offset(self, time: np.datetime64) -> int | None:
        """Give the offset that items with a false flag have at this date, and None for others.

        A few of those that should have the offset lack it, so dark pixels overrule 1000.
        """
        if not self.false_flag:
            return None
        return OFFSET if _OFFSET_LEFT_IN[0] <= time < _OFFSET_LEFT_IN[1] else 0

    @property
    def recency(self) -> float:
        """Give the baseline for sorting. The special value 99.99 counts as very old."""
        return (self.baseline or 0) % 99


def merge_acquisitions(
    times: np.ndarray, metadata: Sequence[Sequence[ItemMetadata]]
) -> list[Acquisition]:
    """Group the time steps by acquisition, and put the newest processing first in each group."""
    datatakes = [found[0].datatake for found in metadata]
    if not all(datatakes):
        datatakes = [""] * len(times)
    groups: list[list[int]] = []
    for step in sorted(range(len(times)), key=lambda i: (datatakes[i], times[i])):
        last = groups[-1][-1] if groups else None
        gap = _DATATAKE_GAP if datatakes[step] else _GAP
        if last is None or datatakes[last] != datatakes[step] or times[step] - times[last] > gap:
            groups.append([])
        groups[-1].append(step)

    def newness(step: int) -> tuple[float, str, str]:
        return max((meta.recency, meta.generated, meta.id) for meta in metadata[step])

    acquisitions = []
    for steps in groups:
        covers = [meta.cloud_cover for i in steps for meta in metadata[i]]
        covers = [cover for cover in covers if not np.isnan(cover)]
        order = tuple(sorted(steps, key=newness, reverse=True))
        cover = float(np.mean(covers)) if covers else np.nan
        acquisitions.append(Acquisition(times[steps[0]], order, cover))
    return sorted(acquisitions, key=lambda found: found.time)


def metadata_from_cube(band: xr.DataArray, attrs: Mapping[str, Any]) -> list[list[ItemMetadata]]:
    """Read one item's metadata for each time step, from the cube's coordinates and attributes."""
    steps = band.sizes["time"]
    coords = _read_coords(band, *(key for keys in _FIELDS.values() for key in keys), "raster:bands")
    scaling = coords.pop("raster:bands", [None])[0]
    earth_search = any(str(name).startswith("earthsearch:") for name in band.coords)
    rows = ({**attrs, **{key: values[i] for key, values in coords.items()}} for i in range(steps))
    return [[_parse_properties(row, scaling, earth_search)] for row in rows]


def metadata_from_items(band: xr.DataArray, items: Any) -> list[list[ItemMetadata]]:
    """Find the items of each time step: by id if the cube has ids, else by time."""
    if isinstance(items, Mapping):
        items = items.get("features", [items])
    elif isinstance(items, str) or not isinstance(items, Iterable):
        items = [items]
    parsed = [read_item(item) for item in items]
    times = band["time"].values
    if ids := _read_coords(band, "id").get("id"):
        by_id = {meta.id: [meta] for _, meta in parsed}
        metadata = [by_id.get(str(name), []) for name in ids]
    else:
        metadata = [[] for _ in times]
        for time, meta in parsed:
            gaps = np.abs(times - time)
            # A loader that groups by solar day stamps a step with its first item's time.
            for step in np.flatnonzero((gaps == gaps.min()) & (gaps < np.timedelta64(12, "h"))):
                metadata[step].append(meta)
    missing = [str(time)[:19] for time, found in zip(times, metadata, strict=True) if not found]
    if missing:
        raise CubeError(
            f"items= has no item for {len(missing)} of the cube's {len(times)} time steps, such "
            f"as {missing[0]}. Pass the items that the cube was loaded from."
        )
    return metadata


def read_item(item: Any) -> tuple[np.datetime64, ItemMetadata]:
    """Read the time and the metadata of a pystac Item or its dict."""
    try:
        content = item if isinstance(item, Mapping) else item.to_dict(transform_hrefs=False)
        properties = {**content["properties"], "id": content["id"]}
        time = pd.Timestamp(properties["datetime"] or properties["start_datetime"]).as_unit("ns")
        if pd.isna(time):
            raise ValueError("it has no time")
        assets = [a for k, a in content.get("assets", {}).items() if standard_name(k)[0] in BANDS]
        scaling = next((a["raster:bands"][0] for a in assets if a.get("raster:bands")), None)
        return time.to_datetime64(), _parse_properties(properties, scaling, False)
    except CubeError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CubeError(
            f"One of the items, a {type(item).__name__}, is not a valid STAC item ({error!r}). "
            "Pass pystac Items or their dicts."
        ) from None


def _parse_properties(
    properties: Mapping[str, Any], scaling: Any, earth_search: bool
) -> ItemMetadata:
    """Interpret an item's properties. ``scaling`` is an entry of a band's ``raster:bands``."""
    facts = {
        field: next((properties[key] for key in keys if _is_given(properties.get(key))), None)
        for field, keys in _FIELDS.items()
    }
    name = str(facts["id"] or "")
    for text in (str(facts["platform"]), name):
        if _OTHER_PLATFORMS.match(text):
            raise CubeError(
                f"This imagery is not from Sentinel-2 ({text}), so its bands are other "
                "wavelengths. Load Sentinel-2 instead; in a search, choose it with collection=."
            )
    names = f"{facts['product']} {facts['uri']} {name} {facts['datatake']}"
    level = re.search(r"(?:MSIL?|_L)(1C|2A)", names)
    baseline = None
    if re.fullmatch(r"\d{1,2}(\.\d{1,2})?", str(facts["baseline"])):
        baseline = float(str(facts["baseline"]))
    elif match := re.search(r"_N(\d\d)\.?(\d\d)", names):
        baseline = float(f"{match[1]}.{match[2]}")

    if _is_true(facts["removed"]):
        offset = 0
    elif baseline is None or baseline > 99:  # 99.99 marks products from outside the baselines.
        offset = None
    elif baseline < 4:
        offset = 0
    elif facts["removed"] is not None or _EARTH_SEARCH_L2A.fullmatch(name):
        offset = None  # In this collection both encodings occur under a false flag.
    else:
        offset = OFFSET

    false_flag = (
        offset is None
        and 4 <= (baseline or 0) < 99
        and _is_given(properties.get("earthsearch:boa_offset_applied"))
        and not (level and level[1] == "1C")
        and not _EARTH_SEARCH_C1.fullmatch(name)
    )
    declared = None
    if isinstance(scaling, Mapping) and scaling.get("scale", 1) != 1:
        declared = round(-scaling.get("offset", 0) / scaling["scale"])
    elif earth_search and baseline is not None:
        declared = OFFSET if baseline >= 4 else 0  # stackstac drops what items disagree on.
    return ItemMetadata(
        id=name,
        level=f"L{level[1]}" if level else None,
        baseline=baseline,
        offset=offset,
        declared=declared,
        datatake=re.sub(r"_N\d\d\.\d\d$", "", str(facts["datatake"] or "")),
        generated=str(facts["generated"] or ""),
        cloud_cover=np.nan if facts["cloud_cover"] is None else float(facts["cloud_cover"]),
        simulated=_is_true(facts["simulated"]),
        false_flag=false_flag,
    )


def _is_given(value: Any) -> bool:
    return value is not None and str(value) not in ("", "nan", "None")


def _is_true(value: Any) -> bool:
    """Read a flag, which saving the cube may have turned into a number or text."""
    return str(value).lower() in ("true", "1", "1.0")


def _read_coords(band: xr.DataArray, *names: str) -> dict[str, list[Any]]:
    """Give one value for each time step. stackstac keeps only one if all items agree."""
    found = {name: band.coords[name].variable for name in names if name in band.coords}
    found = {name: v for name, v in found.items() if set(v.dims) <= {"time"}}
    # .chunk() makes coordinates lazy too. They are tiny, so no threads are started for them.
    options = {} if on_cluster() else {"scheduler": "synchronous"}
    loaded, steps = xr.Dataset(found).compute(**options).variables, band.sizes["time"]
    return {name: np.broadcast_to(loaded[name].values, steps).tolist() for name in found}

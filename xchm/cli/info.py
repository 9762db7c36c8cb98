"""Describe a model file or a map, for ``xchm info``. It starts sooner than other commands."""

from argparse import Namespace
from textwrap import shorten

import xarray as xr

import xchm
from xchm.core.georeference import north_up
from xchm.core.remote import is_http
from xchm.storage.folder import open_folder
from xchm.storage.journal import find_journals, is_finished

_FACTS = (
    "source model_id precision processing_level bands time_coverage_start time_coverage_end "
    "stac_source stac_collection"
)
_LISTS = ("dates", "stac_items", "skipped_items")


def run_info(options: Namespace) -> None:
    folder = open_folder(options.path, None)
    is_store = ".zarr" in options.path if is_http(options.path) else folder.children() - {"."}
    if not is_store:
        print(xchm.Model.load(options.path))
        return
    journals = [] if is_http(options.path) else find_journals(folder)
    if not journals or is_finished(folder):
        print(_summary(xchm.open_map(options.path)))
    for journal, entry in journals:
        print(
            f"Unfinished {'replacement' if entry.staged else 'map'}: {journal.count_done()} of "
            f"{entry.tiles} tiles are done, by model {str(entry.facts['model'])[:12]}. Repeat the "
            "call that began it to resume."
        )


def _summary(data: xr.Dataset) -> str:
    _, grid, _ = north_up(data)
    lines = [
        f"Finished map: {data.attrs.get('title', 'untitled')}",
        f"variables: {', '.join(map(str, data))}",
        f"grid: {grid.shape[0]:,} by {grid.shape[1]:,} px of {grid.pixel_width:g} m, in "
        f"{grid.crs and grid.crs.name}",
        f"bounds: {', '.join(f'{edge:.9g}' for edge in grid.bounds)}",
    ]
    if "year" in data.dims:
        lines.append(f"years: {', '.join(map(str, data['year'].values))}")
    lines += [f"{name}: {data.attrs[name]}" for name in _FACTS.split() if name in data.attrs]
    for name in _LISTS:
        if values := data.attrs.get(name):
            lines.append(
                f"{name} ({len(values.split()):,}): {shorten(values, 80, placeholder=' ...')}"
            )
    if causes := data.attrs.get("skipped_causes"):
        lines.append(f"skipped_causes: {shorten(causes, 400, placeholder=' ...')}")
    return "\n  ".join(lines)

"""Store a map as Zarr, and open it."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any
from uuid import uuid4

import numpy as np
import xarray as xr

from xchm.core.display import progress_bar
from xchm.core.files import check_suffix
from xchm.core.remote import is_http, suppress_logs
from xchm.errors import StoreError, XchmError, list_some, warn
from xchm.mapping.attributes import CHECKSUM, MAP_FORMAT, migrated, raster_attrs
from xchm.mapping.graph import TILE_TASK
from xchm.mapping.scheduling import run_graph
from xchm.storage.folder import WORK, Folder, open_folder
from xchm.storage.journal import (
    Journal,
    JournalEntry,
    find_journals,
    is_finished,
    job_id,
    refuse_other_job,
)
from xchm.storage.layout import Layout, TileIndex, encode_chunk

Journals = list[tuple[Journal, JournalEntry]]

_MOST_FUSED = 200


def to_zarr(
    data: xr.Dataset | xr.DataArray,
    store: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    assume_same: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Compute a map into Zarr that xarray, rioxarray and GDAL open with its CRS.

    Repeat the call to resume it after any failure. No reader opens the store until it is whole.

    Parameters
    ----------
    data : xarray.Dataset or xarray.DataArray
        A map from `predict`, or any other raster with a CRS.
    store : str or path
        A folder, or a URL such as "s3://bucket/map.zarr". A cluster's workers must reach it too.
    overwrite : bool, default False
        Whether to replace another map, finished or not. A finished one stays until the new one
        is whole. Nothing but a Zarr store is ever replaced.
    assume_same : bool, default False
        Whether to resume although the imagery or an edit can't be shown to be the same. The
        model, the grid and the items must still agree.
    storage_options : dict, optional
        Credentials and other options for fsspec.

    Examples
    --------
    >>> cube.chm.predict(model).chm.to_zarr("map.zarr")
    >>> xchm.open_map("map.zarr").height.shape
    (48, 48)
    """
    folder, layout = open_folder(store, storage_options), Layout.of(data)
    if not write_map(folder, layout, overwrite, assume_same):
        warn(f"{folder} already holds this map. Pass overwrite=True to compute it again.")


def open_map(
    store: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> xr.Dataset:
    """Open a stored map lazily. An unfinished or partly copied one is refused.

    Parameters
    ----------
    store : str or path
        The folder or URL that `to_zarr` wrote, with this or any earlier version of xchm.
    storage_options : dict, optional
        Credentials and other options for fsspec.

    Returns
    -------
    xarray.Dataset
        The map, with the attributes that the other functions need.

    Examples
    --------
    >>> out.chm.to_zarr("map.zarr")
    >>> xchm.open_map("map.zarr").attrs["target"]
    'height'
    """
    import zarr

    folder = open_folder(store, storage_options)
    if not is_finished(folder):
        for journal, entry in find_journals(folder):
            raise StoreError(
                f"{folder} is unfinished: {journal.count_done()} of {entry.tiles} tiles are done. "
                "Repeat the call that began it to resume."
            )
        raise XchmError(f"No map at {folder}. Pass a store from to_zarr().")
    is_ours = _check_whole(folder, "Copy it again, with its hidden files.")
    opening = partial(xr.open_zarr, folder.for_zarr(), storage_options=folder.options or None)
    with suppress_logs():
        data = opening()
        if is_ours and is_http(folder.url):
            # The web lists no files, so a missing chunk must fail when it is read. Zarr writes
            # none for a small variable that holds only its fill value.
            small = [str(n) for n, layer in data.variables.items() if "_CRS" not in layer.attrs]
            with zarr.config.set({"array.read_missing_chunks": False}):
                data = data.assign(opening(drop_variables=small).variables)
    data = migrated(data)
    data.attrs.pop("xchm_job", None)
    for layer in data.data_vars.values():
        layer.attrs.pop("_CRS", None)  # NetCDF and GeoTIFF writers can't store a dict.
        if "grid_mapping" in layer.attrs:
            layer.attrs = raster_attrs(layer.dtype) | layer.attrs
    for variable in data.variables.values():
        variable.encoding.pop("compressors", None)  # Zarr format 3 refuses those of format 2.
    targets = str(data.attrs.get("targets") or data.attrs.get("target")).split()
    order = sorted(map(str, data), key=lambda name: (name not in targets, name))
    return xr.Dataset({name: data.variables[name] for name in order}, data.coords, data.attrs)


def write_map(folder: Folder, layout: Layout, overwrite: bool, assume_same: bool) -> bool:
    """Begin or resume the map, and finish it. Give False if it is there already."""
    skipped = sorted(layout.rest.attrs.get("skipped_items", "").split())
    wanted = JournalEntry(layout.facts(), len(layout.places()), False, skipped, True, MAP_FORMAT)
    if (begun := _claim(folder, layout, wanted, overwrite, assume_same)) is None:
        return False
    journal, entry = begun
    job = job_id(wanted.facts)
    attrs = {"xchm_job": job, "skipped_items": " ".join(entry.skipped)}
    attrs = {key: value for key, value in attrs.items() if value}
    small_files = layout.small_files(attrs if entry.checksums else {**attrs, CHECKSUM: None})
    try:
        if places := journal.pending(layout):
            done = entry.tiles - len(places)
            with progress_bar("Mapping", total=entry.tiles, initial=done, unit="tile") as bar:
                run_graph(*write_graph(layout, places, journal, small_files), bar.update)
            if journal.pending(layout):
                raise StoreError(f"Tiles are missing from {folder}. Repeat the call to add them.")
        journal.finish(layout, small_files)
    # Path.mkdir(exist_ok=True) raises FileExistsError if its folder is removed meanwhile.
    except StoreError, FileNotFoundError, FileExistsError:
        if find_journals(folder) or _finished_job(folder) != (job, entry.skipped):
            raise  # Else a second run of this job has finished it.
    return True


def _claim(
    folder: Folder, layout: Layout, wanted: JournalEntry, overwrite: bool, assume_same: bool
) -> tuple[Journal, JournalEntry] | None:
    """Write this run's journal, and then look for other runs. No lock works on every store."""
    others = find_journals(folder)
    if resumed := _resume(others, layout, wanted, overwrite, assume_same):
        return resumed
    if (journal := _begin(folder, wanted, overwrite, others)) is None:
        return None
    if any(other_run.id != journal.id for other_run, _ in find_journals(folder)):
        journal.discard()
        raise StoreError(f"Another run has just begun to write {folder}. Choose another store.")
    if is_finished(folder) and not journal.staged:  # Another run has come and gone meanwhile.
        journal.discard()
        return _claim(folder, layout, wanted, overwrite, assume_same)
    return journal, wanted


def _resume(
    journals: Journals, layout: Layout, wanted: JournalEntry, overwrite: bool, assume_same: bool
) -> tuple[Journal, JournalEntry] | None:
    for journal, entry in journals:
        facts, trusting = wanted.facts, wanted.facts | {"recipe": entry.facts.get("recipe")}
        # The recipe of an earlier format is a hash that this xchm can't repeat.
        is_earlier = entry.format < MAP_FORMAT and trusting == entry.facts
        if assume_same or (is_earlier and journal.agrees_with(layout)):
            facts = trusting
        if facts == entry.facts:
            if not set(wanted.skipped) <= set(entry.skipped):
                entry.skipped = sorted({*entry.skipped, *wanted.skipped})
                journal.check_open()
                journal.save(entry)
            return journal, entry
        if not overwrite:
            raise refuse_other_job(journal, entry, facts)
    return None


def _begin(
    folder: Folder, entry: JournalEntry, overwrite: bool, others: Journals
) -> Journal | None:
    children = folder.children()
    newcomers = [] if others else find_journals(folder)  # Runs that began since we looked.
    if not children:
        advice = "End the name in .zarr. For GeoTIFF, use to_cog."
        check_suffix(folder, (".zarr",), "a Zarr folder", advice)
    entry.staged = "." not in children and is_finished(folder)
    journal = Journal(folder, job_id(entry.facts), entry.staged)
    if children - {WORK} and not (entry.staged or others or newcomers):
        raise FileExistsError(f"{folder} already exists and is no Zarr store. Choose another name.")
    if entry.staged and not overwrite:
        if _finished_job(folder) == (journal.id, entry.skipped):
            if not (others or newcomers):
                _check_whole(folder, "Pass overwrite=True to compute it again.")
                folder.remove_tree(WORK)
            return None
        raise FileExistsError(
            f"{folder} already holds another map. Choose another name, or pass overwrite=True."
        )
    if not newcomers:
        journal.clear_marks()  # A late worker of an earlier run may have left a mark.
    journal.save(entry)
    for other, _ in others:
        other.discard()
    return journal


def _finished_job(folder: Folder) -> tuple[str | None, list[str]]:
    attrs = json.loads(folder.read(".zattrs")) if folder.exists(".zattrs") else {}
    return attrs.get("xchm_job"), attrs.get("skipped_items", "").split()


def _check_whole(folder: Folder, fix: str) -> bool:
    """Refuse a store from `to_zarr` that lacks a file. Say whether it is such a store."""
    if not folder.exists(".zmetadata"):
        if folder.exists(".zgroup") and (_finished_job(folder)[0] or not folder.exists(".zattrs")):
            raise StoreError(f"{folder} is not whole: .zmetadata is missing. {fix}")
        return False
    try:
        metadata = json.loads(folder.read(".zmetadata"))["metadata"]
    except KeyError, ValueError:
        raise StoreError(f"{folder} is not whole: .zmetadata is cut short. {fix}") from None
    if "xchm_job" not in metadata.get(".zattrs", {}):
        return False
    if not is_http(folder.url) and (damaged := folder.damaged(_chunk_files(metadata))):
        raise StoreError(
            f"{folder} is not whole: it lacks all or part of {list_some(damaged, 3)}. {fix}"
        )
    return True


def _chunk_files(metadata: Mapping[str, Any]) -> Iterator[str]:
    for key, array in metadata.items():
        name = key.removesuffix("/.zarray")
        is_ours = name in ("x", "y") or "_CRS" in metadata.get(f"{name}/.zattrs", {})
        if is_ours and (array["compressor"] or {}).get("id") == "blosc":
            sizes = zip(array["shape"], array["chunks"], strict=True)
            for index in product(*(range(-(-size // chunk)) for size, chunk in sizes)):
                yield f"{name}/{'.'.join(map(str, index))}"


@dataclass(frozen=True, repr=False)
class _Writer:
    journal: Journal
    metadata: Mapping[str, bytes]

    def write(self, variable: str, name: str, values: np.ndarray) -> None:
        self.journal.write(name, encode_chunk(self.metadata[variable], np.asarray(values)))

    def mark(self, place: TileIndex, *_written: None) -> None:
        self.journal.mark(place)

    def unless_done(self, place: TileIndex, task: Callable[..., None], *arguments: Any) -> None:
        """Skip a finished tile. A scheduler repeats a task if its worker dies before it reports."""
        if not self.journal.is_done(place):
            self.journal.check_open()
            task(*arguments)


def write_graph(
    layout: Layout, places: Sequence[TileIndex], journal: Journal, small_files: Mapping[str, bytes]
) -> tuple[dict[Any, Any], list[Any]]:
    """Give the graph, and for each tile the key that marks it done when it is all written."""
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import DataNode, Task, TaskRef

    run = uuid4().hex  # No result of an earlier run stands for a write in this one.
    key = f"xchm-store-{run}"
    writer = TaskRef(key)
    metadata = {name: small_files[f"{name}/.zarray"] for name in layout.arrays}
    tasks: dict[Any, Any] = {key: DataNode(key, _Writer(journal, metadata))}
    ends, blocks = {}, set()
    for turn, place in enumerate(places):
        written = []
        for variable, index, name in layout.chunks(place):
            key, block = f"xchm-chunk-{run}", (layout.arrays[variable].name, *index)
            tasks[key, name] = Task(
                (key, name), _Writer.write, writer, variable, name, TaskRef(block)
            )
            written.append(TaskRef((key, name)))
            blocks.add(block)
        end = f"xchm-map-{run}", f"{len(places) - turn:07}"  # Dask orders equal tasks by key.
        tasks[end] = Task(end, _Writer.mark, writer, place, *written)
        ends[end] = place
    whole = HighLevelGraph.merge(*(array.dask for array in layout.arrays.values()))
    graph = dict(whole.cull(blocks)) | tasks
    _fuse_tiles(graph, ends, writer)
    return graph, list(ends)


def _fuse_tiles(graph: dict[Any, Any], ends: Mapping[Any, TileIndex], writer: Any) -> None:
    """Make one task of a tile and all that follows from it, so that its result never waits."""
    from dask.core import get_dependencies, reverse_dict
    from dask.task_spec import GraphNode, Task

    tiles = [key for key in graph if isinstance(key, tuple) and key[0].startswith(TILE_TASK)]
    if not tiles:
        return
    dependents = reverse_dict({key: get_dependencies(graph, key) for key in graph})
    groups: defaultdict[Any, set[Any]] = defaultdict(set)
    for tile in tiles:
        found, queue = {tile}, [tile]
        while queue and len(found) <= _MOST_FUSED:
            queue += (new := dependents[queue.pop()] - found)
            found |= new
        reached = found & ends.keys()
        if not queue and len(reached) == 1 and all(isinstance(graph[k], GraphNode) for k in found):
            groups[reached.pop()] |= found
    for end, keys in groups.items():
        fused: Any = Task.fuse(*(graph.pop(key) for key in keys), key=end)
        graph[end] = Task(end, _Writer.unless_done, writer, ends[end], fused.func, *fused.args)

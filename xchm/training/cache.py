"""The folder that holds a fit's imagery, labels and checkpoints."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count, groupby
from pathlib import Path
from uuid import uuid4

import numpy as np
from dask.base import tokenize
from dask.system import CPU_COUNT

from xchm.core.display import progress_bar
from xchm.core.files import user_name
from xchm.core.grid import Grid
from xchm.core.windows import Window, shifted, tight_window, widen, window_shape
from xchm.errors import LabelError, StoreError, XchmError
from xchm.imagery.readers import TileReader
from xchm.imagery.slots import Slot, filled_days
from xchm.training.sites import Site

CHECKPOINT = ".safetensors"
IMAGERY = ".pixels.npy"
_FIX = "Pass cache= a folder on a disk with room."

CONTEXT = 12  # Pixels of imagery around the labels.
_MOST_READS = 8


@dataclass(frozen=True)
class Cache:
    """``mark`` names a file by which a worker can tell that it sees this very folder."""

    folder: Path
    mark: str

    def load(self, name: str) -> np.ndarray:
        """Mapped anew for each use, so that pages once read don't stay in the process."""
        return np.asarray(np.load(self.folder / name, "r"))

    def save(self, name: str, values: np.ndarray) -> None:
        with self.writing(name) as path, path.open("wb") as file:
            np.save(file, np.ascontiguousarray(values))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Whole or not at all."""
        draft = self.folder / f"{name}.part"
        try:
            yield draft
            draft.replace(self.folder / name)
        except OSError as error:
            raise StoreError(f"Can't write to {self.folder} ({error}). {_FIX}") from None

    def reserve(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self.folder).free):
            raise XchmError(
                f"The imagery around the labels takes {size / 1e9:.3g} GB, and {self.folder} has "
                f"{free / 1e9:.3g} GB free. {_FIX}"
            )


@contextmanager
def open_cache(parent: str | os.PathLike[str] | None, key: str) -> Iterator[Cache]:
    """Downloaded imagery stays in a user's folder, and in ours for a fit that may be resumed.

    Checkpoints are left to their own fit to remove.
    """
    try:
        root = _private_folder() if parent is None else Path(parent).expanduser().resolve()
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"Can't make the cache ({error}). {_FIX}") from None
    with _unused_folder(root, key) as folder:
        cache = Cache(folder, f"{uuid4().hex}.mark")
        with cache.writing(cache.mark) as path:
            path.touch()
        keep_imagery = True
        try:
            yield cache
            keep_imagery = parent is not None
        except XchmError as error:
            keep_imagery = parent is not None or isinstance(error, OSError)
            raise
        finally:
            _clear(folder, (CHECKPOINT, IMAGERY) if keep_imagery else (CHECKPOINT,))


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"xchm-{user_name()}")
    folder.mkdir(0o700, exist_ok=True)
    if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


@contextmanager
def _unused_folder(root: Path, key: str) -> Iterator[Path]:
    """Fits that run at once on the same imagery each get their own."""
    from filelock import FileLock, Timeout

    for seat in count():
        folder = root / f"xchm-fit-{key[:16]}-{seat}"
        try:
            lock = FileLock(folder.with_suffix(".lock")).acquire(blocking=False)
        except Timeout:
            continue
        except OSError as error:
            raise StoreError(f"Can't write to {root} ({error}). {_FIX}") from None
        with lock:
            folder.mkdir(exist_ok=True)
            yield folder
        return


def _clear(folder: Path, kept: tuple[str, ...]) -> None:
    for path in folder.iterdir():
        if not path.name.endswith(kept):
            path.unlink()
    with suppress(OSError):  # It is not empty.
        folder.rmdir()


@dataclass(frozen=True, eq=False)
class Patch:
    """A ``window`` of one site in one period. Its arrays are in a cache, its labels in ``parts``.

    Those are "all" and, once they are split, "training", "validation" and "test".
    """

    name: str
    imagery: str
    site: int
    period: int
    window: Window
    grid: Grid
    days: np.ndarray

    def pixels(self, cache: Cache) -> np.ndarray:
        """int16 (date, band, y, x). On disk a pixel's series is in one piece, for small crops."""
        return cache.load(self.imagery).transpose(2, 3, 0, 1)

    def load(self, cache: Cache, part: str) -> np.ndarray:
        return cache.load(f"{self.name}.{part}.npy")

    def save(self, cache: Cache, part: str, values: np.ndarray) -> None:
        cache.save(f"{self.name}.{part}.npy", values)


@dataclass(frozen=True, eq=False)
class Gathered:
    """``min_slots`` is the fewest that a pixel may fill. ``digest`` is of the pixels."""

    patches: list[Patch]
    min_slots: int
    digest: str


def cache_key(sites: Sequence[Site]) -> str:
    return tokenize([(site.cube.grid.bounds, site.cube.grid.shape) for site in sites])


def gather(
    cache: Cache,
    sites: Sequence[Site],
    bands: Sequence[str],
    slots: Sequence[Slot],
    min_slots: int | None = None,
) -> Gathered:
    readers = [TileReader(site.cube, bands, site.rankings) for site in sites]
    patches = [
        patch
        for index, (site, reader) in enumerate(zip(sites, readers, strict=True))
        for patch in _copy_labels(cache, site, index, reader, slots)
    ]
    _copy_imagery(cache, patches, readers)
    digest, histogram = hashlib.sha256(), np.zeros(len(slots) + 1, np.int64)
    for patch in patches:
        digest.update(cache.load(patch.imagery).data)
        filled = np.count_nonzero(patch.pixels(cache)[:, 0], axis=0)
        patch.save(cache, "filled", filled.astype(np.uint16))
        histogram += np.bincount(
            filled[np.isfinite(patch.load(cache, "all"))], None, len(histogram)
        )
    typical = 1 + np.searchsorted(histogram[1:].cumsum(), histogram[1:].sum() / 2)
    min_slots = min_slots or max(int(typical) // 2, 1)
    if not histogram[min_slots:].any():
        raise LabelError(
            f"The cube is missing on every date, or has fewer than {min_slots}, wherever the "
            "reference has values. Check the cube's mask, or load imagery for the reference's area."
        )
    usable = [patch for patch in patches if _drop_unseen(cache, patch, min_slots)]
    return Gathered(usable, min_slots, digest.hexdigest())


def _copy_labels(
    cache: Cache, site: Site, index: int, reader: TileReader, slots: Sequence[Slot]
) -> Iterator[Patch]:
    days = [filled_days(ranking, slots) for ranking in site.rankings]
    for number, (tile, values) in enumerate(site.labels.tiles()):
        tight = tight_window(np.isfinite(values))
        window, inside = widen(shifted(tight, tile), CONTEXT, site.cube.grid.shape)
        labels = np.full(window_shape(window), np.nan, np.float32)
        labels[inside] = values[tight]
        for period in range(len(days)):
            name = f"{index}.{period}.{number}"
            patch = Patch(
                name, name + ".npy", index, period, window, site.cube.grid[window], days[period]
            )
            if reader.archive:  # Only a catalogue's items name their pixels beyond doubt.
                # A map's identity leaves out which items are skipped, so that it can resume.
                key = tokenize(reader.identity, reader.archive.acquisitions, period, window)
                patch = replace(patch, imagery=key + IMAGERY)
            patch.save(cache, "all", labels)
            yield patch


def _copy_imagery(cache: Cache, patches: Sequence[Patch], readers: Sequence[TileReader]) -> None:
    def size(patch: Patch) -> int:
        return 2 * len(readers[0].recipe.bands) * len(patch.days) * int(np.prod(patch.grid.shape))

    def source(patch: Patch) -> tuple[int, int]:
        return patch.site, patch.period

    def is_whole(patch: Patch) -> bool:
        path = cache.folder / patch.imagery
        return path.name.endswith(IMAGERY) and path.exists() and path.stat().st_size > size(patch)

    missing = sorted((patch for patch in patches if not is_whole(patch)), key=source)
    total = sum(map(size, missing))
    step = min(CPU_COUNT, _MOST_READS)
    cache.reserve(total)
    with progress_bar("Reading", total=total, unit="B", unit_scale=True, delay=2) as bar:
        for (site, period), group in groupby(missing, source):
            waiting = list(group)
            for some in (waiting[start : start + step] for start in range(0, len(waiting), step)):
                found = readers[site].read(period, [patch.window for patch in some])
                for patch in some:
                    cache.save(patch.imagery, found.pop(0).transpose(2, 3, 0, 1))
                    bar.update(size(patch))


def _drop_unseen(cache: Cache, patch: Patch, min_slots: int) -> bool:
    """Whether any label is left."""
    labels = np.where(patch.load(cache, "filled") >= min_slots, patch.load(cache, "all"), np.nan)
    patch.save(cache, "all", labels)
    return bool(np.isfinite(labels).any())

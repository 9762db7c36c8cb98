"""The folder that holds a fit's checkpoints, and its labels with the inputs around them."""

import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import batched, count, groupby
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np
from dask.base import tokenize
from dask.system import CPU_COUNT
from filelock import FileLock, Timeout

from xchm.core.display import progress_bar
from xchm.core.files import user_name, write_through_draft
from xchm.core.grid import Grid
from xchm.core.windows import Window, shifted, tight_window, widen, window_shape
from xchm.errors import LabelError, StoreError, XchmError
from xchm.imagery.sensors import InputReader
from xchm.networks.inputs import InputTile, Observations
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
        """Map the file anew for each use, so that pages once read don't stay in the process."""
        return np.asarray(np.load(self.folder / name, "r"))

    def save(self, name: str, values: np.ndarray) -> None:
        with self.writing(name) as path, path.open("wb") as file:
            np.save(file, np.ascontiguousarray(values))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Give a draft, so that the file is written whole or not at all."""
        path = self.folder / name
        try:
            with write_through_draft(path.with_name(f"{name}.part"), path, flush=False) as draft:
                yield draft
        except OSError as error:
            raise StoreError(f"Can't write to {self.folder} ({error}). {_FIX}") from None

    def reserve(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self.folder).free):
            raise XchmError(
                f"The imagery around the labels takes {size / 1e9:.3g} GB, and {self.folder} has "
                f"{free / 1e9:.3g} GB free. {_FIX}"
            )


@contextmanager
def open_cache(parent: str | os.PathLike[str] | None, sites: Sequence[Site]) -> Iterator[Cache]:
    """Open a cache for one fit, and clear it afterwards.

    Downloaded imagery stays in a user's folder, and in ours for a fit that may be resumed.
    Checkpoints are left to their own fit to remove.
    """
    try:
        root = _private_folder() if parent is None else Path(parent).expanduser().resolve()
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"Can't make the cache ({error}). {_FIX}") from None
    key = tokenize([(site.cube.grid.bounds, site.cube.grid.shape) for site in sites])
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
    """Lock a folder. Fits that run at once on the same imagery each get their own."""
    for number in count():
        folder = root / f"xchm-fit-{key[:16]}-{number}"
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


class Part(StrEnum):
    """The arrays that a patch has beside its imagery. Labels are NaN where there are none."""

    LABELS = auto()
    N_OBS = auto()  # The slots that each pixel fills.
    UNSEEN = auto()  # The labels that the starting model was not trained on.
    NEW = auto()  # Those of them from which blocks may be drawn, and that it has never met.
    ONCE_HELD_OUT = auto()  # Those from which blocks may be drawn, and that calibrated it.
    TRAINING = auto()
    VALIDATION = auto()
    TEST = auto()
    CENTRES = auto()  # The flat indices of the training labels.


@dataclass(frozen=True, eq=False)
class Patch:
    """A ``window`` of one site in one period. ``files`` hold its groups of inputs in a cache."""

    name: str
    files: tuple[str, ...]
    site: int
    period: int
    window: Window
    grid: Grid
    days: np.ndarray

    def arrays(self, cache: Cache) -> list[np.ndarray]:
        """Give each group as (date, channel, y, x). On disk, a pixel's series is in one piece."""
        return [cache.load(name).transpose(2, 3, 0, 1) for name in self.files]

    def tile(self, cache: Cache, window: Window) -> InputTile:
        arrays = [np.array(array[:, :, *window], order="C") for array in self.arrays(cache)]
        return InputTile.from_stored(arrays, self.days)

    def load(self, cache: Cache, part: Part) -> np.ndarray:
        return cache.load(f"{self.name}.{part}.npy")

    def save(self, cache: Cache, part: Part, values: np.ndarray) -> None:
        cache.save(f"{self.name}.{part}.npy", values)


class CachedPatches(NamedTuple):
    """``min_slots`` is the fewest that a pixel may fill, and ``digest`` hashes all inputs."""

    patches: list[Patch]
    min_slots: int
    digest: str


def cache_patches(
    cache: Cache, sites: Sequence[Site], slots: int, min_slots: int | None = None
) -> CachedPatches:
    """Copy the labels and the inputs around them into the cache, one tile at a time."""
    patches = [patch for i, site in enumerate(sites) for patch in _copy_labels(cache, site, i)]
    _copy_inputs(cache, patches, [site.reader for site in sites])
    digest, histogram = hashlib.sha256(), np.zeros(slots + 1, np.int64)
    for patch in patches:
        for name in patch.files:
            digest.update(cache.load(name).data)
        n_obs = Observations.from_stored(patch.arrays(cache)[0]).valid.sum(0)
        patch.save(cache, Part.N_OBS, n_obs.astype(np.uint16))
        labelled = np.isfinite(patch.load(cache, Part.LABELS))
        histogram += np.bincount(n_obs[labelled], minlength=len(histogram))
    typical = 1 + np.searchsorted(histogram[1:].cumsum(), histogram[1:].sum() / 2)
    min_slots = min_slots or max(int(typical) // 2, 1)
    if not histogram[min_slots:].any():
        raise LabelError(
            f"The cube is missing on every date, or has fewer than {min_slots}, wherever the "
            "reference has values. Check the cube's mask, or load imagery for the reference's area."
        )
    usable = [patch for patch in patches if _drop_unobserved(cache, patch, min_slots)]
    return CachedPatches(usable, min_slots, digest.hexdigest())


def _copy_labels(cache: Cache, site: Site, index: int) -> Iterator[Patch]:
    reader, optical = site.reader, site.reader.optical
    for number, (tile, values) in enumerate(site.labels.tiles()):
        tight = tight_window(np.isfinite(values))
        window, inside = widen(shifted(tight, tile), CONTEXT, site.cube.grid.shape)
        labels = np.full(window_shape(window), np.nan, np.float32)
        labels[inside] = values[tight]
        for period, dates in enumerate(reader.axes):
            name = f"{index}.{period}.{number}"
            files = [f"{name}.{group}.npy" for group in range(1 + len(reader.covariates))]
            if optical.archive:  # Only a catalogue's items name their pixels beyond doubt.
                # A map's identity leaves out which items are skipped, so that it can resume.
                source = optical.identity, optical.archive.acquisitions, period, window
                files[0] = tokenize(source, dates.optical, len(dates.days)) + IMAGERY
            grid = site.cube.grid[window]
            patch = Patch(name, tuple(files), index, period, window, grid, dates.days)
            patch.save(cache, Part.LABELS, labels)
            yield patch


def _copy_inputs(cache: Cache, patches: Sequence[Patch], readers: Sequence[InputReader]) -> None:
    def size(patch: Patch) -> int:
        return 2 * len(readers[0].bands) * len(patch.days) * math.prod(patch.grid.shape)

    def covariate_size(patch: Patch) -> int:
        layers = (len(c.channels) * (len(patch.days) if c.slots else 1) for c in covariates)
        return 4 * sum(layers) * math.prod(patch.grid.shape)

    def source(patch: Patch) -> tuple[int, int]:
        return patch.site, patch.period

    def is_kept(patch: Patch) -> bool:
        path = cache.folder / patch.files[0]
        return path.name.endswith(IMAGERY) and path.exists() and path.stat().st_size > size(patch)

    missing = sorted((patch for patch in patches if not is_kept(patch)), key=source)
    total, covariates = sum(map(size, missing)), readers[0].covariates
    cache.reserve(total + sum(map(covariate_size, patches)))
    with progress_bar("Reading", total=total, unit="B", unit_scale=True, delay=2) as bar:
        for (site, period), group in groupby(missing, source):
            for some in batched(group, min(CPU_COUNT, _MOST_READS), strict=False):
                found = readers[site].read_optical(period, [patch.window for patch in some])
                for patch in some:
                    cache.save(patch.files[0], found.pop(0).transpose(2, 3, 0, 1))
                    bar.update(size(patch))
    for patch in patches:
        found = readers[patch.site].read_covariates(patch.period, patch.window)
        for name, values in zip(patch.files[1:], found, strict=True):
            cache.save(name, values.transpose(2, 3, 0, 1))


def _drop_unobserved(cache: Cache, patch: Patch, min_slots: int) -> bool:
    """Drop the labels of pixels with too few observations, and say whether any label is left."""
    observed = patch.load(cache, Part.N_OBS) >= min_slots
    labels = np.where(observed, patch.load(cache, Part.LABELS), np.nan)
    patch.save(cache, Part.LABELS, labels)
    return bool(np.isfinite(labels).any())

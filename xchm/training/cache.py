"""The folder that holds a fit's imagery, labels and checkpoints."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from uuid import uuid4

import numpy as np

from xchm.errors import StoreError, XchmError
from xchm.files import user_name

CHECKPOINT = ".safetensors"
IMAGERY = ".pixels.npy"
_FIX = "Pass cache= a folder on a disk with room."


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

"""A folder on a disk or in an object store, in which a file appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from xchm.core.files import (
    atomic_replace,
    public_name,
    temporary_folder,
    temporary_folder_in,
    user_path,
    write_through_draft,
    writing_to,
)
from xchm.core.parallel import waiting_pool
from xchm.core.remote import TransferError, filesystem, retry
from xchm.errors import StoreError, XchmError
from xchm.options import OPTIONS

WORK = ".xchm"  # Holds all that is unfinished.


def open_folder(place: Any, options: Mapping[str, Any] | None) -> Folder:
    if not isinstance(place, str | os.PathLike):
        raise XchmError(
            f"A store is a path or a URL such as 's3://bucket/map.zarr'; got "
            f"{type(place).__name__}. Credentials go in storage_options=."
        )
    url = os.fspath(place)
    if "://" in url and not url.startswith("file://"):
        return _Bucket(user_path(url), options)
    return Folder(str(Path(url.removeprefix("file://")).expanduser().resolve()))


class Folder:
    """A folder on a disk. File names are relative, with forward slashes."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or "/"
        self.options: dict[str, Any] | None = None

    def __str__(self) -> str:
        return public_name(self.url)

    def for_zarr(self) -> Any:
        """Give what xarray can open. Zarr reads a path as a URL, and would cut it at some signs."""
        if "://" in self.url or not re.search("[#?;]|::", self.url):
            return self.url
        from zarr.storage import LocalStore

        store: Any = LocalStore(self.url, read_only=True)
        store.modified = Path(self.url).stat().st_mtime_ns  # Dask's names change with the map.
        return store

    def children(self) -> set[str]:
        root = Path(self.url)
        if not root.exists():
            return set()
        return {path.name for path in root.iterdir()} if root.is_dir() else {"."}

    def files(self, under: str = "") -> set[str]:
        root = Path(self.url)
        walk = os.walk(root / under)
        return {
            Path(top, name).relative_to(root).as_posix() for top, _, names in walk for name in names
        }

    def damaged(self, chunks: Iterable[str]) -> list[str]:
        """Name the chunks that are missing or cut short. Blosc's header holds their length."""

        def is_whole(path: Path) -> bool:
            with suppress(FileNotFoundError), path.open("rb") as file:
                length = int.from_bytes(file.read(16)[12:], "little")
                return 0 < length == file.seek(0, os.SEEK_END)
            return False

        return [name for name in chunks if not is_whole(Path(self.url, name))]

    def exists(self, name: str) -> bool:
        return Path(self.url, name).exists()

    def read(self, name: str) -> bytes:
        return Path(self.url, name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        draft, path = Path(self.url, WORK, f"{uuid4().hex}.part"), Path(self.url, name)
        with writing_to(self):
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                with write_through_draft(draft, path):
                    draft.write_bytes(content)
                    path.parent.mkdir(parents=True, exist_ok=True)
            except FileNotFoundError:
                raise self._busy() from None

    def take(self, source: Path, name: str) -> None:
        """Move a file in from `drafts`."""
        Path(self.url, name).parent.mkdir(parents=True, exist_ok=True)
        atomic_replace(source, Path(self.url, name))

    def locked(self) -> AbstractContextManager[Any]:
        """Keep other runs out, until the block or the process ends."""
        from filelock import FileLock, Timeout

        with writing_to(self):
            try:
                Path(self.url).mkdir(parents=True, exist_ok=True)
                return FileLock(Path(self.url, "lock")).acquire(blocking=False)
            except Timeout, FileNotFoundError, FileExistsError:
                raise self._busy() from None

    def _busy(self) -> StoreError:
        return StoreError(f"Another run is writing {self}. Wait for it, or choose another place.")

    def drafts(self) -> AbstractContextManager[Path]:
        """Give a folder in which to make files for `take`."""
        return temporary_folder_in(Path(self.url), "drafts-")

    def move(self, moves: Mapping[str, str]) -> None:
        for old, new in moves.items():
            with suppress(FileNotFoundError):  # A second run of the same job was quicker.
                self.take(Path(self.url, old), new)

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            Path(self.url, name).unlink(missing_ok=True)
        for parent in sorted({p for name in names for p in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                Path(self.url, parent).rmdir()

    def remove_tree(self, name: str) -> None:
        shutil.rmtree(Path(self.url, name), ignore_errors=True)


class _Bucket(Folder):
    """A folder in any store that fsspec reaches. There, objects are written whole anyway."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        super().__init__(url)
        self.options, self._attempts = dict(options or {}), OPTIONS["attempts"]

    def _do[T](self, action: Callable[[Any, str], T]) -> T:
        try:
            return retry(lambda: action(*filesystem(self.url, self.options)), self._attempts)
        except TransferError as error:
            raise StoreError(
                f"Can't use the store {self} ({error}). Check its address, the credentials and "
                "storage_options=."
            ) from None

    def children(self) -> set[str]:
        def listing(store: Any, root: str) -> list[str]:
            with suppress(FileNotFoundError):
                return [
                    p[len(root) :].strip("/") or ("." if store.isfile(p) else "")
                    for p in store.ls(root, False)
                ]
            return []

        return set(self._do(listing)) - {""}

    def files(self, under: str = "") -> set[str]:
        def listing(store: Any, root: str) -> set[str]:
            return {path[len(root) + 1 :] for path in store.find(f"{root}/{under}")}

        return {name for name in self._do(listing) if name and not name.endswith("/")}

    def damaged(self, chunks: Iterable[str]) -> list[str]:
        files = self.files()
        return [name for name in chunks if name not in files]

    def exists(self, name: str) -> bool:
        return self._do(lambda store, root: store.exists(f"{root}/{name}"))

    def read(self, name: str) -> bytes:
        return self._do(lambda store, root: store.cat_file(f"{root}/{name}"))

    def write(self, name: str, content: bytes) -> None:
        self._do(lambda store, root: store.pipe_file(f"{root}/{name}", content))

    def take(self, source: Path, name: str) -> None:
        self._do(lambda store, root: store.put_file(str(source), f"{root}/{name}"))

    def locked(self) -> AbstractContextManager[Any]:
        return nullcontext()  # fsspec has no locks.

    def drafts(self) -> AbstractContextManager[Path]:
        return temporary_folder("drafts")

    def move(self, moves: Mapping[str, str]) -> None:
        def copy(old: str) -> None:
            self._do(lambda store, root: store.cp_file(f"{root}/{old}", f"{root}/{moves[old]}"))

        with waiting_pool("store") as pool:
            list(pool.map(copy, moves))
        self.remove(moves)

    def remove(self, names: Collection[str]) -> None:
        def remove_one(store: Any, root: str, name: str) -> None:
            with suppress(FileNotFoundError):
                store.rm_file(f"{root}/{name}")  # rm would read * and [ in a name as a pattern.

        with waiting_pool("store") as pool:
            list(pool.map(lambda name: self._do(partial(remove_one, name=name)), names))

    def remove_tree(self, name: str) -> None:
        self.remove(self.files(name))

"""Name users' files safely, and write them whole or not at all."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from urllib.parse import urlsplit

from xchm.errors import StoreError

_FULL, _LOCKED = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), (errno.EROFS, errno.EACCES, errno.EPERM)
_ELSEWHERE = "choose another place"


def public_name(source: object) -> str:
    """A path or URL for error messages, without the parts that may be secrets.

    >>> public_name("https://me:password@example.org/model?token=secret")
    'https://example.org/model'
    """
    if "://" not in str(source) or not re.search("[?@#]", str(source)):
        return str(source)
    parts = urlsplit(str(source))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def is_taken(path: Path) -> bool:
    """Whether anything could be lost here. An empty folder is free."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


@contextmanager
def writing_to(place: object, other_way: str = _ELSEWHERE) -> Iterator[None]:
    """Say which disk is full or locked. The system names a draft of ours, or nothing."""
    try:
        yield
    except OSError as error:
        locked = error.errno in _LOCKED and _is_near(error.filename, place)
        if not locked and error.errno not in _FULL:
            raise
        fix = "Allow writing there" if locked else "Make room and repeat the call"
        failure = StoreError(f"Can't write to {place}: {error.strerror}. {fix}, or {other_way}.")
        raise failure from None


def _is_near(path: str | None, place: object) -> bool:
    """Whether it is in the place or on the way to it, and so not a locked input."""
    ours, named = Path(str(place)), Path(path or "")
    return ours.is_relative_to(named) or named.is_relative_to(ours)


@contextmanager
def drafts_in(parent: Path, prefix: str, other_way: str = _ELSEWHERE) -> Iterator[Path]:
    """A new folder, which goes when the block ends."""
    with writing_to(parent, other_way):
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=prefix, dir=parent) as folder:
            yield Path(folder)


def scratch(purpose: str) -> AbstractContextManager[Path]:
    return drafts_in(Path(gettempdir()), f"xchm-{purpose}-", "point TMPDIR at another disk")


def put_in_place(draft: Path, path: Path) -> None:
    """Flushed first, or a power cut could keep the name and lose the content."""
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def staged(destination: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Give a file to write to, which becomes ``destination`` if the block succeeds."""
    path = Path(destination).expanduser().resolve()

    def refuse_existing() -> None:
        if is_taken(path) and not overwrite:
            raise FileExistsError(
                f"{destination} already exists. Choose another name, or pass overwrite=True."
            )

    if path.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Name a file in it.")
    refuse_existing()
    with drafts_in(path.parent, f".{path.name}.unfinished-") as folder:
        yield folder / "new"
        refuse_existing()  # Another run may have finished meanwhile.
        put_in_place(folder / "new", path)

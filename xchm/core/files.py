"""Name and open users' files, and write them whole or not at all."""

import errno
import getpass
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import IO
from urllib.parse import urlsplit
from zipfile import ZipFile

from xchm.core.remote import hide_from_logs, suppress_logs
from xchm.errors import StoreError, XchmError

_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_LOCKED = errno.EROFS, errno.EACCES, errno.EPERM
_ELSEWHERE = "choose another place"
_ZIP_MEMBER = re.compile(r"/vsizip/\{(.*)\}/(.*)")  # GDAL's name for a file in a zip file.
_FORMATS = {
    *(".csv", ".doc", ".docx", ".gpkg", ".h5", ".htm", ".html", ".jpeg", ".jpg", ".json", ".md"),
    *(".nc", ".odt", ".pdf", ".png", ".pptx", ".shp", ".svg", ".tif", ".tiff", ".txt", ".xls"),
    *(".xlsx", ".zarr", ".zip"),
}


def public_name(source: object) -> str:
    """Give a path or URL for messages, without the parts that may be secret.

    >>> public_name("https://me:password@example.org/model?token=secret")
    'https://example.org/model'
    """
    if member := split_member(str(source)):
        return "/".join(member)
    if "://" not in str(source) or not re.search("[?@#]", str(source)):
        return str(source)
    parts = urlsplit(str(source))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def user_path(source: str | os.PathLike[str]) -> str:
    """Prepare a user's path or URL for a library: expand ~, and keep its secrets out of logs."""
    name = os.path.expanduser(source)  # noqa: PTH111  (Path would spoil a URL.)
    if "://" in name:
        hide_from_logs(name)
    return name


def suffix_of(name: object) -> str:
    """Give the extension of a path or URL, in lower case."""
    return Path(public_name(name)).suffix.lower()


def check_suffix(destination: object, allowed: tuple[str, ...], content: str, fix: str) -> None:
    """Refuse to write under a name that promises another format."""
    if (suffix := suffix_of(destination)) in _FORMATS and suffix not in allowed:
        raise XchmError(
            f"{public_name(destination)} ends in {suffix}, but this call writes {content}. {fix}"
        )


@contextmanager
def open_file(name: str) -> Iterator[IO[bytes]]:
    """Open a path, a URL or a file in a zip file for reading."""
    if member := split_member(name):
        with ZipFile(member[0]) as archive:
            if member[1] not in archive.NameToInfo:
                raise FileNotFoundError(errno.ENOENT, "No such file in the zip file", name)
            with archive.open(member[1]) as file:
                yield file
    elif "://" in name:
        import fsspec

        with suppress_logs(), fsspec.open(name, expand=False) as file:
            yield file
    else:
        with Path(name).open("rb") as file:
            yield file


def zip_members(path: str) -> list[str]:
    """Name each file in a zip file, in a way that GDAL and `open_file` both understand."""
    with ZipFile(path) as archive:
        names = [member.filename for member in archive.infolist() if not member.is_dir()]
    return [f"/vsizip/{{{Path(path).absolute()}}}/{name}" for name in sorted(names)]


def split_member(name: str) -> tuple[str, str] | None:
    """Give the zip file and the path in it, if the name is one from `zip_members`."""
    found = _ZIP_MEMBER.fullmatch(name)
    return (found[1], found[2]) if found else None


@contextmanager
def atomic_write(destination: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Give a file to write to, which becomes ``destination`` if the block succeeds."""
    path = Path(destination).expanduser().resolve()

    def refuse_existing() -> None:
        if path.exists() and not overwrite:
            raise FileExistsError(
                f"{destination} already exists. Choose another name, or pass overwrite=True."
            )

    if path.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Name a file in it.")
    refuse_existing()
    with (
        temporary_folder_in(path.parent, f".{path.name}.unfinished-") as folder,
        write_through_draft(folder / "new", path) as draft,
    ):
        yield draft
        refuse_existing()  # Another run may have finished meanwhile.


@contextmanager
def write_through_draft(draft: Path, path: Path, flush: bool = True) -> Iterator[Path]:
    """Give ``draft`` to write to. Rename it to ``path`` if the block succeeds, else delete it.

    Both must be on one disk. A scratch file need not survive a power cut, so it needs no ``flush``.
    """
    try:
        yield draft
        atomic_replace(draft, path, flush)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def atomic_replace(draft: Path, path: Path, flush: bool = True) -> None:
    """Rename a file. Without ``flush``, a power cut could keep the name and lose the content."""
    if flush:
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
    draft.replace(path)


def is_taken(path: Path) -> bool:
    """Say whether writing here could destroy anything. An empty folder counts as free."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


def temporary_folder(purpose: str) -> AbstractContextManager[Path]:
    """Make a folder in the system's temporary folder, and delete it when the block ends."""
    fix = "point TMPDIR at another disk"
    return temporary_folder_in(Path(gettempdir()), f"xchm-{purpose}-", fix)


@contextmanager
def temporary_folder_in(parent: Path, prefix: str, other_way: str = _ELSEWHERE) -> Iterator[Path]:
    """Make a folder in ``parent``, and delete it when the block ends."""
    with writing_to(parent, other_way):
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=prefix, dir=parent) as folder:
            yield Path(folder)


def user_name() -> str:
    """Name the user, for files in a temporary folder. A container's user may have only a number."""
    try:
        return getpass.getuser()
    except OSError:
        return str(os.getuid())


@contextmanager
def writing_to(place: object, other_way: str = _ELSEWHERE) -> Iterator[None]:
    """Name the place if its disk is full or locked. The system names only a draft, or nothing."""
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
    """Say whether the path is inside the place or above it, and so is not a locked input."""
    ours, named = Path(str(place)), Path(path or "")
    return ours.is_relative_to(named) or named.is_relative_to(ours)

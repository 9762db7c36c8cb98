"""Write a file or a folder whole, or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def is_taken(path: Path) -> bool:
    """Whether anything could be lost here. An empty folder is free."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


@contextmanager
def staged(destination: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Give a path to write to, which becomes ``destination`` if the block succeeds."""
    path = Path(destination).expanduser().resolve()

    def refuse_existing() -> None:
        if is_taken(path) and not overwrite:
            raise FileExistsError(
                f"{destination} already exists. Choose another name, or pass overwrite=True."
            )

    refuse_existing()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{path.name}.unfinished-", dir=path.parent) as folder:
        draft = Path(folder, "new")
        yield draft
        refuse_existing()  # Another run may have finished meanwhile.
        if path.is_dir() and draft.is_dir():
            path.rename(Path(folder, "old"))
        draft.replace(path)

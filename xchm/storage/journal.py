"""What a store says about the run that is filling it.

Until every tile is done the store has no Zarr metadata, so no reader opens it. docs/formats.md
describes the files.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from xchm.errors import StoreError, list_some
from xchm.storage.folder import WORK, Folder
from xchm.storage.layout import Layout, TileIndex, decode_chunk

_GROUP_FILES = (".zgroup", "zarr.json")  # Of Zarr formats 2 and 3.
_TILES_COMPARED, _TOLERANCE = 3, 0.005
_ADVICE = {
    "tile size": "Pass predict() the chunks= that it had: {old}.",
    "recipe": (
        "The imagery, an edit, a setting or xchm's version differs, or can't be shown to be the "
        "same. If you know that the map is the same, pass assume_same=True."
    ),
}


class JournalEntry(msgspec.Struct):
    """``staged`` keeps the chunks apart while an earlier map is still in the store."""

    facts: dict[str, Any]
    tiles: int
    staged: bool
    skipped: list[str]
    checksums: bool = False  # Whether all of the tiles have them.
    format: int = 1


def job_id(facts: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True, repr=False)
class Journal:
    """The files of one run in a store. The object is small, since workers hold it too."""

    folder: Folder
    id: str
    staged: bool

    @property
    def _home(self) -> str:
        return f"{WORK}/{self.id}"

    def save(self, entry: JournalEntry) -> None:
        self.folder.write(f"{self._home}/items.txt", "\n".join(entry.facts["item list"]).encode())
        self.folder.write(f"{self._home}/job.json", msgspec.json.encode(entry))

    def clear_marks(self) -> None:
        self.folder.remove_tree(f"{self._home}/done")

    def discard(self) -> None:
        self.folder.remove([f"{self._home}/job.json"])
        self.folder.remove_tree(self._home)

    def check_open(self) -> None:
        if not self.folder.exists(f"{self._home}/job.json"):
            raise StoreError(
                f"{self.folder} no longer holds this run, or this worker can't see it. On a "
                "cluster, write to an object store or to a disk that all workers share."
            )

    def write(self, name: str, content: bytes) -> None:
        self.check_open()
        self.folder.write(self._chunk(name), content)

    def mark(self, place: TileIndex) -> None:
        self.folder.write(self._mark(place), b"")

    def is_done(self, place: TileIndex) -> bool:
        return self.folder.exists(self._mark(place))

    def count_done(self) -> int:
        return len(self.folder.files(f"{self._home}/done"))

    def pending(self, layout: Layout) -> list[TileIndex]:
        """List the tiles that lack a mark or one of their files. Those lose their marks."""
        files = self.folder.files()

        def is_whole(place: TileIndex) -> bool:
            names = (name for _, _, name in layout.chunks(place))
            return all(self._chunk(name) in files or name in files for name in names)

        places = [p for p in layout.places() if self._mark(p) not in files or not is_whole(p)]
        self.folder.remove(files & set(map(self._mark, places)))
        return places

    def agrees_with(self, layout: Layout) -> bool:
        """Compute a few finished tiles again, and say whether they equal the stored ones.

        Tiles with values are chosen from all over the finished part.
        """
        import dask

        files, metadata, compared = self.folder.files(), layout.small_files({}), 0

        def stored(variable: str, name: str) -> np.ndarray:
            path = self._chunk(name) if self._chunk(name) in files else name
            return decode_chunk(metadata[f"{variable}/.zarray"], self.folder.read(path))

        finished = sorted(set(layout.places()) - set(self.pending(layout)))
        for number in np.random.default_rng(0).permutation(len(finished)):
            chunks = list(layout.chunks(finished[number]))
            old = [stored(variable, name) for variable, _, name in chunks]
            if np.isnan(old[0]).all() and number:
                continue
            new = dask.compute(*(layout.arrays[variable].blocks[i] for variable, i, _ in chunks))
            if not all(map(_is_close, old, new, strict=True)):
                return False
            if (compared := compared + 1) == _TILES_COMPARED:
                break
        return True

    def finish(self, layout: Layout, small_files: Mapping[str, bytes]) -> None:
        """Write the metadata. Each step can be repeated, so a crash here resumes like any other."""
        self.check_open()
        folder = self.folder
        chunks = {name for place in layout.places() for _, _, name in layout.chunks(place)}
        files = folder.files()
        moves = {self._chunk(n): n for n in chunks if self.staged and self._chunk(n) in files}
        if moves:
            folder.remove([name for name in (*_GROUP_FILES, ".zmetadata") if name in files])
        stale = files - chunks - (set() if moves else small_files.keys())
        folder.remove({name for name in stale if not name.startswith(f"{WORK}/")})
        folder.move(moves)
        for name in sorted(small_files, key=lambda name: (name == ".zgroup", name == ".zmetadata")):
            folder.write(name, small_files[name])
        self.discard()
        folder.remove_tree(WORK)

    def _chunk(self, name: str) -> str:
        return f"{self._home}/chunks/{name}" if self.staged else name

    def _mark(self, place: TileIndex) -> str:
        return f"{self._home}/done/{place[0]}.{place[1]}"


def _is_close(stored: np.ndarray, computed: np.ndarray) -> bool:
    """Allow for another device's rounding. A stored chunk at the map's edge is padded."""
    old, new = stored[*map(slice, computed.shape)].astype(float), computed.astype(float)
    same_gaps = np.array_equal(np.isnan(old), np.isnan(new))
    return same_gaps and np.nansum(abs(new - old)) <= _TOLERANCE * np.nansum(abs(old))


def is_finished(folder: Folder) -> bool:
    return any(map(folder.exists, _GROUP_FILES))


def find_journals(folder: Folder) -> list[tuple[Journal, JournalEntry]]:
    found = []
    for name in sorted(folder.files(WORK)):
        if name.endswith("/job.json") and name.count("/") == 2:
            try:
                entry = msgspec.json.decode(folder.read(name), type=JournalEntry)
            except msgspec.DecodeError:
                raise StoreError(f"{folder}/{name} is damaged. Delete it to start over.") from None
            found.append((Journal(folder, name.split("/")[1], entry.staged), entry))
    return found


def refuse_other_job(journal: Journal, entry: JournalEntry, facts: Mapping[str, Any]) -> StoreError:
    changed = [name for name in facts if facts[name] != entry.facts.get(name)]
    name = changed[0]
    old, new = entry.facts.get(name), facts[name]
    advice = _ADVICE.get(name, "To resume it, repeat the call that began it.").format(old=old)
    if name == "item list":
        added, lost = (
            list_some(sorted(set(a) - set(b or ())), 5) or "none"
            for a, b in ((new, old), (old or (), new))
        )
        items = f"{journal.folder}/{WORK}/{journal.id}/items.txt"
        advice = f"New: {added}. Missing: {lost}. To search for its own, pass ids={items!r}."
    return StoreError(
        f"{journal.folder} holds an unfinished map ({journal.count_done()} of {entry.tiles} tiles) "
        f"with another {name}. {advice} Or choose another store, or pass overwrite=True."
    )

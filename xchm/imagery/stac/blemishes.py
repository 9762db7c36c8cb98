"""The items that a cube does without, and how many of them it may do without unasked."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from xchm.errors import AssetError, CubeError, some

UNREADABLE, AMBIGUOUS = "unreadable", "ambiguous"
# Shares of a search's items. More points to a fault in the search, not to ordinary blemishes.
MOST_OF_ONE_CAUSE, MOST_IN_ALL = 0.05, 0.1


class Cause(NamedTuple):
    """Why an item is left out. ``keyword`` is the value of ``skip=`` that accepts any number."""

    text: str
    keyword: str
    other_fix: str = ""


LACKS_BAND = Cause("a band is not listed", UNREADABLE, "leave the band out of bands=")
FILE_GONE = Cause("a file is gone", UNREADABLE)
FILE_BAD = Cause("a file is gone, refused or damaged", UNREADABLE)
NO_OFFSET = Cause("the offset can't be told", AMBIGUOUS, "state it with offset=0 or offset=1000")
NAMED = Cause("named in skip=", "")


class Blemish(NamedTuple):
    cause: Cause
    detail: str = ""


type Blemishes = Mapping[str, Blemish]  # By the item's id.


def may_leave_out(count: int, items: int) -> bool:
    """Say whether this many items may be left out for one cause. The limit is rounded up."""
    share = MOST_OF_ONE_CAUSE * items
    return count <= (math.ceil(round(share, 6)) if share >= 1 else 0)


def are_too_many(blemishes: Blemishes, items: int, skip: Collection[str]) -> bool:
    counts = [len(names) for names in _by_cause(_unasked(blemishes, skip)).values()]
    return not may_leave_out(max(counts, default=0), items) or sum(counts) >= MOST_IN_ALL * items


def refusal(blemishes: Blemishes, items: int, skip: Collection[str]) -> CubeError:
    """Name every cause, with all the fixes."""
    unasked = _unasked(blemishes, skip)
    causes = _by_cause(unasked)
    keywords = sorted({cause.keyword for cause in causes} | {UNREADABLE, AMBIGUOUS} & set(skip))
    lines = [
        f"{len(unasked)} of {items} items can't be used. That is too many to leave out unasked: "
        f"the limit is {MOST_OF_ONE_CAUSE:.0%} for one cause, and under {MOST_IN_ALL:.0%} in all."
    ]
    for cause, group in causes.items():
        fix = f" You can {cause.other_fix}." if cause.other_fix else ""
        lines.append(f"- {_describe(cause, group, items, 12)}.{fix}")
    lines.append(f"To do without all of them, pass skip={keywords}.")
    return (AssetError if FILE_GONE in causes else CubeError)("\n".join(lines))


def report(blemishes: Blemishes, items: int, skip: Collection[str]) -> str:
    """Say what was left out without being asked for. The text is empty if nothing was."""
    unasked = _unasked(blemishes, skip)
    causes = "; ".join(_describe(*pair, items, 3) for pair in _by_cause(unasked).items())
    return causes and (
        f"{len(unasked)} of {items} items are left out, and the next best pass fills their place "
        f"({causes}). The attribute skipped_causes lists them all."
    )


def record(blemishes: Blemishes) -> str:
    """List every item under its cause, for the attribute ``skipped_causes``."""
    return "; ".join(
        f"{cause.text}: {', '.join(f'{n} ({d})' if d else n for n, d in group.items())}"
        for cause, group in _by_cause(blemishes).items()
    )


def _describe(cause: Cause, group: dict[str, str], items: int, most: int) -> str:
    share = f"{len(group)} of {items} items"
    if cause == LACKS_BAND:
        bands = sorted({band for detail in group.values() for band in detail.split()})
        return f"{share} have no {' or no '.join(bands)}: {some(group, most)}"
    names = (f"{detail} of item {name}" if detail else name for name, detail in group.items())
    return f"in {share}, {cause.text}: {some(names, most)}"


def _unasked(blemishes: Blemishes, skip: Collection[str]) -> Blemishes:
    return {
        name: blemish
        for name, blemish in blemishes.items()
        if name not in skip and blemish.cause.keyword not in skip
    }


def _by_cause(blemishes: Blemishes) -> dict[Cause, dict[str, str]]:
    """Give each cause's items, with their details."""
    groups: dict[Cause, dict[str, str]] = defaultdict(dict)
    for name, (cause, detail) in sorted(blemishes.items()):
        groups[cause][name] = detail
    return groups

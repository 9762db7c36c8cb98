"""Divide the year into slots. A slot is a range of days, with one observation for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xchm.errors import CubeError
from xchm.imagery.acquisitions import Acquisition

YEAR = 365
PERIODS = (None, "year", "all")
# The first and last day of the year, from 1. A slot may run over New Year.
Slot = tuple[int, int]
# For each slot, its acquisitions from best to worst; for each of those, its time steps.
Ranking = list[list[tuple[int, ...]]]

_REACH = 20  # Days that a slot may extend past the acquisitions that it was made from.
_LONGEST_SEASON = np.timedelta64(400, "D")


def days_of_year(acquisitions: Sequence[Acquisition]) -> np.ndarray:
    """Give days from 1 to 365. 29 February counts as the 28th, so that all years agree."""
    times = pd.DatetimeIndex([found.time for found in acquisitions])
    return np.asarray(times.day_of_year - (times.is_leap_year & (times.day_of_year >= 60)), int)


def split_periods(
    acquisitions: Sequence[Acquisition], period: str | None
) -> dict[int | None, list[Acquisition]]:
    """Group the acquisitions by calendar year, or put them all under the key None."""
    if period not in PERIODS:
        raise CubeError(f"period= must be one of {PERIODS}; got {period!r}.")
    if period is None and acquisitions[-1].time - acquisitions[0].time > _LONGEST_SEASON:
        raise CubeError(
            f"The cube runs from {str(acquisitions[0].time)[:10]} to "
            f"{str(acquisitions[-1].time)[:10]}, more than a year. "
            "Pass period='year' to treat each year apart or period='all' to pool "
            "them, or select one year."
        )
    groups: dict[int | None, list[Acquisition]] = {}
    for found in acquisitions:
        year = pd.Timestamp(found.time).year if period == "year" else None
        groups.setdefault(year, []).append(found)
    return groups


def make_slots(acquisitions: Sequence[Acquisition], most: int) -> tuple[Slot, ...]:
    """Cut the season into ``most`` equal parts, and give empty parts to their neighbours.

    The parts have equal lengths, not equal numbers of acquisitions. That keeps each slot wide
    enough for another year to fill it.
    """
    days = days_of_year(acquisitions)
    times = np.array([found.time for found in acquisitions])
    distinct = np.unique(days)
    if times.max() - times.min() < np.timedelta64(YEAR, "D"):
        start = days[times.argmin()]
    else:
        gaps = np.diff(distinct, prepend=distinct[-1] - YEAR)
        start = distinct[gaps.argmax() if gaps.max() > 2 * _REACH else 0]
    elapsed = np.sort((distinct - start) % YEAR)
    parts = np.rint(elapsed * (most - 1) / max(elapsed[-1], 1))
    groups = np.split(elapsed, np.flatnonzero(np.diff(parts)) + 1)
    slots = []
    for i, group in enumerate(groups):
        before = (group[0] - groups[i - 1][-1] - 1) % YEAR
        after = (groups[(i + 1) % len(groups)][0] - group[-1] - 1) % YEAR
        first = group[0] - min(before // 2, _REACH)
        last = group[-1] + min(after - after // 2, _REACH)
        slots.append((int((first + start - 1) % YEAR + 1), int((last + start - 1) % YEAR + 1)))
    return tuple(slots)


def rank_acquisitions(acquisitions: Sequence[Acquisition], slots: Sequence[Slot]) -> Ranking:
    """Order each slot's acquisitions by cloud cover, then nearness to its middle, then time."""
    days = days_of_year(acquisitions)
    covers = np.nan_to_num([found.cloud_cover for found in acquisitions], nan=np.inf)
    ranking = []
    for first, last in slots:
        length, elapsed = (last - first) % YEAR, (days - first) % YEAR
        order = np.lexsort((np.abs(elapsed - length / 2), covers))
        ranking.append([acquisitions[i].steps for i in order if elapsed[i] <= length])
    return ranking


def filled_days(ranking: Ranking, slots: Sequence[Slot]) -> np.ndarray:
    """Give the day of the year in the middle of each slot that has an acquisition.

    >>> filled_days([[(0,)], [], [(1,)]], [(1, 30), (31, 300), (356, 20)])
    array([15.5,  5.5])
    """
    first, last = np.array(slots)[[bool(acquisitions) for acquisitions in ranking]].T
    return (first - 1 + (last - first) % YEAR / 2) % YEAR + 1


@dataclass(frozen=True)
class SlotPlan:
    """How a model's input is filled: its bands, and each period's slots that have imagery."""

    bands: tuple[str, ...]
    rankings: list[Ranking]

    def allocate(self, period: int, shape: tuple[int, int]) -> np.ndarray:
        """Make the zeros (slot, band, y, x) that `fill_slot` writes into."""
        return np.zeros((len(self.rankings[period]), len(self.bands), *shape), np.int16)

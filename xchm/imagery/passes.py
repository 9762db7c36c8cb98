"""Merge items into satellite passes: a point lies in up to four tiles, and in reprocessed twins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xchm.imagery.metadata import Record

# Neighbouring tiles are seconds apart, and two satellites' passes ten minutes or more.
_GAP = np.timedelta64(5, "m")
_DATATAKE_GAP = np.timedelta64(1, "h")


@dataclass(frozen=True)
class Pass:
    """``steps`` index the cube's time axis; the first lies on top and the rest fill its holes."""

    time: np.datetime64
    steps: tuple[int, ...]
    cloud_cover: float


def merge_passes(times: np.ndarray, records: Sequence[Sequence[Record]]) -> list[Pass]:
    datatakes = [found[0].datatake for found in records]
    if not all(datatakes):
        datatakes = [""] * len(times)
    groups: list[list[int]] = []
    for step in sorted(range(len(times)), key=lambda i: (datatakes[i], times[i])):
        last = groups[-1][-1] if groups else None
        gap = _DATATAKE_GAP if datatakes[step] else _GAP
        if last is None or datatakes[last] != datatakes[step] or times[step] - times[last] > gap:
            groups.append([])
        groups[-1].append(step)

    def newness(step: int) -> tuple[float, str, str]:
        return max((r.recency, r.generated, r.id) for r in records[step])

    passes = []
    for steps in groups:
        covers = [r.cloud_cover for i in steps for r in records[i] if not np.isnan(r.cloud_cover)]
        order = tuple(sorted(steps, key=newness, reverse=True))
        passes.append(Pass(times[steps[0]], order, float(np.mean(covers)) if covers else np.nan))
    return sorted(passes, key=lambda found: found.time)

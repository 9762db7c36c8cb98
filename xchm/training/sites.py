"""Pair cubes with references, and choose the passes that each gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xchm.errors import CubeError, XchmError
from xchm.imagery.cube import Cube, inspect
from xchm.imagery.metadata import LANDSCAPE
from xchm.imagery.passes import Pass
from xchm.imagery.slots import Ranking, Slot, days_of_year, rank_passes, split_periods
from xchm.reference.labels import Labels
from xchm.reference.opening import open_labels
from xchm.reference.reading import Reading


@dataclass(frozen=True, eq=False)
class Site:
    """A cube, its labels, and a ranking of its passes for each period."""

    cube: Cube
    labels: Labels
    rankings: list[Ranking]

    @property
    def landscape(self) -> str:
        return self.cube.provenance.get(LANDSCAPE, "")


def pair(data: Any, reference: Any) -> tuple[list[Cube], list[Any]]:
    """A list of references goes with a list of cubes; anything else is one for all."""
    if not isinstance(data, list | tuple):
        return [inspect(data)], [reference]
    references = reference if isinstance(reference, list | tuple) else [reference] * len(data)
    if not data or len(data) != len(references):
        raise XchmError(
            f"Pass one reference a cube; got {len(data)} cubes and {len(references)} references."
        )
    return [inspect(source) for source in data], list(references)


def check_alike(cubes: Sequence[Cube]) -> None:
    first = cubes[0]
    for i, cube in enumerate(cubes):
        close = cube.has_resolution(first.resolution)
        if cube.bands != first.bands or cube.level != first.level or not close:
            raise CubeError(
                f"Cube {i} is {_describe(cube)}, but cube 0 is {_describe(first)}. Give every "
                "cube the same bands, product level and resolution."
            )


def _describe(cube: Cube) -> str:
    return f"{cube.level} at {cube.resolution:g} m with {' '.join(cube.bands)}"


def draw_passes(passes: Sequence[Pass], most: int, generator: np.random.Generator) -> list[Pass]:
    """The passes on ``most`` random days of the year, however cloudy, as in the paper."""
    days = days_of_year(passes)
    drawn = generator.permutation(np.unique(days))[:most]
    return [found for found, day in zip(passes, days, strict=True) if day in drawn]


def rank_periods(
    cube: Cube, slots: Sequence[Slot], period: str | None, favoured: Sequence[Pass] = ()
) -> list[Ranking]:
    first = {found.steps for found in cube.passes if any(found is other for other in favoured)}
    return [
        [
            sorted(ranked, key=lambda steps: steps not in first)
            for ranked in rank_passes(group, slots)
        ]
        for group in split_periods(cube.passes, period).values()
    ]


def open_sites(
    cubes: Sequence[Cube],
    references: Sequence[Any],
    rankings: Sequence[list[Ranking]],
    reading: Reading,
) -> list[Site]:
    sites = []
    for cube, reference, ranked in zip(cubes, references, rankings, strict=True):
        labels = open_labels(reference, cube.grid, reading)
        sites.append(Site(cube, labels, [ranking for ranking in ranked if any(ranking)]))
        # Point clouds of all sites share a cell, or their heights would not mean the same.
        if labels.cell:
            reading = replace(reading, cell=labels.cell)
    return sites

"""Pair cubes with references, and choose the passes that each gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from xchm.core.validation import LANDSCAPE, check_choice, check_range
from xchm.errors import CubeError, XchmError
from xchm.imagery.acquisitions import Acquisition
from xchm.imagery.cube import Cube, inspect_cube
from xchm.imagery.slots import (
    YEAR,
    Ranking,
    Slot,
    days_of_year,
    make_slots,
    rank_acquisitions,
    split_periods,
)
from xchm.mapping.predict import check_match
from xchm.model.model import Model
from xchm.model.spec import MOST_MEMBERS
from xchm.networks.registry import ARCHITECTURES, Architecture
from xchm.reference.labels import LabelOptions, Labels
from xchm.reference.quantities import common_units
from xchm.reference.sources import grid_labels
from xchm.training.config import TrainingConfig

_DATES, _MEMBERS = 40, 6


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
        return [inspect_cube(data)], [reference]
    references = reference if isinstance(reference, list | tuple) else [reference] * len(data)
    if not data or len(data) != len(references):
        raise XchmError(
            f"Pass one reference a cube; got {len(data)} cubes and {len(references)} references."
        )
    return [inspect_cube(source) for source in data], list(references)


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


def draw_acquisitions(
    acquisitions: Sequence[Acquisition], most: int, generator: np.random.Generator
) -> list[Acquisition]:
    """The passes on ``most`` random days of the year, however cloudy, as in the paper."""
    days = days_of_year(acquisitions)
    drawn = generator.permutation(np.unique(days))[:most]
    return [found for found, day in zip(acquisitions, days, strict=True) if day in drawn]


def rank_periods(
    cube: Cube, slots: Sequence[Slot], period: str | None, favoured: Sequence[Acquisition] = ()
) -> list[Ranking]:
    first = {
        found.steps for found in cube.acquisitions if any(found is other for other in favoured)
    }
    return [
        [
            sorted(ranked, key=lambda steps: steps not in first)
            for ranked in rank_acquisitions(group, slots)
        ]
        for group in split_periods(cube.acquisitions, period).values()
    ]


def open_sites(
    cubes: Sequence[Cube],
    references: Sequence[Any],
    rankings: Sequence[list[Ranking]],
    label_options: LabelOptions,
) -> list[Site]:
    sites = []
    for cube, reference, ranked in zip(cubes, references, rankings, strict=True):
        labels = grid_labels(reference, cube.grid, label_options)
        sites.append(Site(cube, labels, [ranking for ranking in ranked if any(ranking)]))
        # Point clouds of all sites share a cell, or their heights would not mean the same.
        if labels.cell:
            label_options = replace(label_options, cell=labels.cell)
    return sites


@dataclass(frozen=True, eq=False)
class EnsembleConfig:
    """The ensemble to be made."""

    architecture: Architecture
    members: int
    bands: tuple[str, ...]
    init: Model | None

    @classmethod
    def of(
        cls, cubes: Sequence[Cube], architecture: Any, members: Any, init: Model | None
    ) -> EnsembleConfig:
        if architecture is not None:
            check_choice("architecture", architecture, ARCHITECTURES)
        if members is not None:
            members = check_range("members", members, 1, MOST_MEMBERS)
        if init is None:
            check_alike(cubes)
            return cls(architecture or "convlstm", members or _MEMBERS, tuple(cubes[0].bands), None)
        if architecture not in (None, init.spec.architecture):
            raise XchmError(
                f"architecture={architecture!r}, but init= is a {init.spec.architecture!r} model. "
                "Leave one of them out."
            )
        for cube in cubes:  # A simulated start is fine: the new model is scored on the new labels.
            check_match(cube, structs.replace(init.spec, simulated=False))
        return cls(init.spec.architecture, members or init.spec.members, init.spec.bands, init)


def label_options_for(init: Model | None, keywords: dict[str, Any]) -> LabelOptions:
    """Unless told otherwise, a model's target keeps its definition."""
    given = {name: value for name, value in keywords.items() if value is not None}
    same = init and given.get("target", init.spec.target.name) == init.spec.target.name
    if not (init and same):
        return LabelOptions(**given)
    return LabelOptions(**init.spec.target.label_options | given).for_target_in(
        init.spec.target.units
    )


def plan_sites(
    cubes: Sequence[Cube],
    references: Sequence[Any],
    label_options: LabelOptions,
    recipe: TrainingConfig,
    design: EnsembleConfig,
    when: tuple[int | None, str | None],
    generator: np.random.Generator,
) -> tuple[list[Site], tuple[Slot, ...]]:
    """``when`` is ``dates`` and ``period``."""
    dates, period = when
    most = _DATES if dates is None else check_range("dates", dates, 1, YEAR)
    acquisitions = [found for cube in cubes for found in cube.acquisitions]
    drawn: list[Acquisition] = []
    if design.init and dates is None:
        slots = design.init.spec.slots
    elif recipe.sampling == "random":
        slots = make_slots(drawn := draw_acquisitions(acquisitions, most, generator), YEAR)
    else:
        slots = make_slots(acquisitions, most)
    rankings = [rank_periods(cube, slots, period, drawn) for cube in cubes]
    if not all(any(map(any, ranked)) for ranked in rankings):
        raise CubeError(
            f"A cube has no date in the model's slots, from day {slots[0][0]} to day "
            f"{slots[-1][1]} of the year. Load that season, or pass dates= to make new slots."
        )
    sites = open_sites(cubes, references, rankings, label_options)
    common_units(site.labels.units for site in sites)
    return sites, slots

"""Check a call of ``fit``, and settle all that needs no pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from xchm.errors import CubeError, XchmError
from xchm.imagery.cube import Cube
from xchm.imagery.passes import Pass
from xchm.imagery.slots import YEAR, Slot, make_slots
from xchm.mapping.matching import check_match
from xchm.model import Model
from xchm.model.spec import MOST_MEMBERS
from xchm.networks.dimensions import ARCHITECTURES, Architecture
from xchm.reference.reading import Reading
from xchm.reference.units import common_units
from xchm.training.recipe import Recipe, check_choice, check_range
from xchm.training.sites import Site, check_alike, draw_passes, open_sites, rank_periods

_DATES, _MEMBERS = 40, 6


@dataclass(frozen=True, eq=False)
class Design:
    """The ensemble to be made."""

    architecture: Architecture
    members: int
    bands: tuple[str, ...]
    init: Model | None

    @classmethod
    def of(
        cls, cubes: Sequence[Cube], architecture: Any, members: Any, init: Model | None
    ) -> Design:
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
            check_match(cube, replace(init.spec, simulated=False))
        return cls(init.spec.architecture, members or init.spec.members, init.spec.bands, init)


def reading_for(init: Model | None, keywords: dict[str, Any]) -> Reading:
    """Unless told otherwise, a model's target keeps its definition."""
    given = {name: value for name, value in keywords.items() if value is not None}
    same = init and given.get("target", init.spec.target.name) == init.spec.target.name
    if not (init and same):
        return Reading(**given)
    return Reading(**init.spec.target.reading | given).for_target_in(init.spec.target.units)


def plan_sites(
    cubes: Sequence[Cube],
    references: Sequence[Any],
    reading: Reading,
    recipe: Recipe,
    design: Design,
    when: tuple[int | None, str | None],
    generator: np.random.Generator,
) -> tuple[list[Site], tuple[Slot, ...]]:
    """``when`` is ``dates`` and ``period``."""
    dates, period = when
    most = _DATES if dates is None else check_range("dates", dates, 1, YEAR)
    passes = [found for cube in cubes for found in cube.passes]
    drawn: list[Pass] = []
    if design.init and dates is None:
        slots = design.init.spec.slots
    elif recipe.sampling == "random":
        slots = make_slots(drawn := draw_passes(passes, most, generator), YEAR)
    else:
        slots = make_slots(passes, most)
    rankings = [rank_periods(cube, slots, period, drawn) for cube in cubes]
    if not all(any(map(any, ranked)) for ranked in rankings):
        raise CubeError(
            f"A cube has no date in the model's slots, from day {slots[0][0]} to day "
            f"{slots[-1][1]} of the year. Load that season, or pass dates= to make new slots."
        )
    sites = open_sites(cubes, references, rankings, reading)
    common_units(site.labels.units for site in sites)
    return sites, slots

"""Check a call of ``fit``, and open its sites. A site is a cube with its labels and covariates.

Nothing here reads a pixel of the imagery.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from xchm.core.validation import LANDSCAPE, check_range
from xchm.errors import CubeError, XchmError
from xchm.imagery.acquisitions import Acquisition
from xchm.imagery.cube import Cube, inspect_cube
from xchm.imagery.sensors import Covariate, InputReader, open_covariate
from xchm.imagery.slots import (
    YEAR,
    Ranking,
    Slot,
    days_of_year,
    make_slots,
    rank_acquisitions,
    split_periods,
)
from xchm.mapping.predict import check_match, open_covariates
from xchm.model.model import Model
from xchm.model.spec import MOST_MEMBERS
from xchm.networks.registry import find_architecture
from xchm.reference.labels import LabelOptions, Labels
from xchm.reference.quantities import common_units
from xchm.reference.sources import grid_labels

_DATES, _MEMBERS = 40, 6

# A cube's rankings by year, or one under None.
Rankings = dict[int | None, Ranking]


@dataclass(frozen=True, eq=False)
class Site:
    cube: Cube
    labels: Labels
    reader: InputReader

    @property
    def landscape(self) -> str:
        return self.cube.provenance.get(LANDSCAPE, "")


@dataclass(frozen=True, eq=False)
class EnsembleConfig:
    """The ensemble that is to be trained. ``init`` is the model that it starts from, if any."""

    architecture: str
    config: dict[str, Any]
    members: int
    bands: tuple[str, ...]
    init: Model | None

    @classmethod
    def of(
        cls, cubes: Sequence[Cube], architecture: Any, config: Any, members: Any, init: Model | None
    ) -> EnsembleConfig:
        if members is not None:
            members = check_range("members", members, 1, MOST_MEMBERS)
        if init is None:
            architecture = "convlstm" if architecture is None else str(architecture)
            find_architecture(architecture)
            _check_alike(cubes)
            bands = tuple(cubes[0].bands)
            return cls(architecture, _as_json(config or {}), members or _MEMBERS, bands, None)
        spec = init.spec
        _check_as_init("architecture", architecture, spec.architecture)
        _check_as_init("architecture_config", config, spec.architecture_config)
        for cube in cubes:  # A simulated start is fine: the new model is scored on the new labels.
            check_match(cube, msgspec.structs.replace(spec, simulated=False))
        members = members or spec.members
        return cls(spec.architecture, spec.architecture_config, members, spec.bands, init)

    def open_covariates(
        self, cubes: Sequence[Cube], names: Any, slots: tuple[Slot, ...]
    ) -> list[list[Covariate]]:
        """Open the covariates of each cube. A model that is fine-tuned keeps its own."""
        if names is not None:
            names = list(names) if isinstance(names, list | tuple) else [names]
            if not all(isinstance(name, str) and names.count(name) == 1 for name in names):
                raise XchmError("covariates= must name each registered sensor once, in a list.")
        if self.init:
            spec = self.init.spec
            _check_as_init("covariates", names, [group.name for group in spec.inputs[1:]])
            return [
                [replace(c, slots=slots) if c.slots else c for c in open_covariates(cube, spec)]
                for cube in cubes
            ]
        found = [[open_covariate(name, cube, slots) for name in names or ()] for cube in cubes]
        for same in zip(*found, strict=True):
            if len(kinds := {covariate.description for covariate in same}) > 1:
                raise CubeError(
                    f"The covariate {same[0].name} is {' at one site, and '.join(sorted(kinds))} "
                    "at another. Make its sensor give the same everywhere."
                )
        return found


def _check_as_init(name: str, given: Any, own: Any) -> None:
    if given not in (None, own):
        raise XchmError(f"{name}={given!r}, but init= has {own!r}. Leave one of them out.")


def _as_json(config: Any) -> dict[str, Any]:
    """Give the configuration as the model's file will give it back."""
    try:
        return msgspec.json.decode(msgspec.json.encode(config), type=dict[str, Any])
    except TypeError, msgspec.DecodeError:
        raise XchmError(
            "architecture_config= must be a dict of numbers, strings and lists, because it is "
            f"stored as JSON; got {config!r:.80}."
        ) from None


def _check_alike(cubes: Sequence[Cube]) -> None:
    def describe(cube: Cube) -> str:
        return f"{cube.level} at {cube.resolution:g} m with {' '.join(cube.bands)}"

    first = cubes[0]
    for i, cube in enumerate(cubes):
        close = cube.has_resolution(first.resolution)
        if cube.bands != first.bands or cube.level != first.level or not close:
            raise CubeError(
                f"Cube {i} is {describe(cube)}, but cube 0 is {describe(first)}. Give every "
                "cube the same bands, product level and resolution."
            )


def label_options_for(init: Model | None, given: Mapping[str, Any]) -> LabelOptions:
    """Keep the definition of a model's target, unless the user gives another."""
    given = {name: value for name, value in given.items() if value is not None}
    if init is None or given.get("target", init.spec.target.name) != init.spec.target.name:
        return LabelOptions(**given)
    target = init.spec.target
    return LabelOptions(**target.label_options | given).for_target_in(target.units)


def pair_with_references(data: Any, reference: Any) -> tuple[list[Cube], list[Any]]:
    """Pair a list of cubes with a list of references. Any other reference serves all cubes."""
    if not isinstance(data, list | tuple):
        return [inspect_cube(data)], [reference]
    references = reference if isinstance(reference, list | tuple) else [reference] * len(data)
    if not data or len(data) != len(references):
        raise XchmError(
            f"Pass one reference for each cube; got {len(data)} cubes and {len(references)} "
            "references."
        )
    return [inspect_cube(source) for source in data], list(references)


def choose_slots(
    cubes: Sequence[Cube], init: Model | None, dates: int | None, sampling: str, seed: int
) -> tuple[tuple[Slot, ...], list[Acquisition]]:
    """Give the model's date slots, and the acquisitions that random sampling drew for them."""
    most = _DATES if dates is None else check_range("dates", dates, 1, YEAR)
    acquisitions = [found for cube in cubes for found in cube.acquisitions]
    if init and dates is None:
        return init.spec.slots, []
    if sampling == "slots":
        return make_slots(acquisitions, most), []
    # The paper takes random days of the year, however cloudy they are.
    days = days_of_year(acquisitions)
    chosen = np.random.default_rng(seed).permutation(np.unique(days))[:most]
    drawn = [found for found, day in zip(acquisitions, days, strict=True) if day in chosen]
    return make_slots(drawn, YEAR), drawn


def rank_periods(
    cube: Cube, slots: Sequence[Slot], period: str | None, favoured: Sequence[Acquisition] = ()
) -> Rankings:
    """Rank the cube's acquisitions for each slot of each period, with the favoured ones first."""
    first = {found.steps for found in cube.acquisitions if any(found is f for f in favoured)}
    return {
        year: [
            sorted(ranked, key=lambda steps: steps not in first)
            for ranked in rank_acquisitions(acquisitions, slots)
        ]
        for year, acquisitions in split_periods(cube.acquisitions, period).items()
    }


def open_sites(
    cubes: Sequence[Cube],
    references: Sequence[Any],
    bands: Sequence[str],
    slots: Sequence[Slot],
    rankings: Sequence[Rankings],
    covariates: Sequence[Sequence[Covariate]],
    label_options: LabelOptions,
) -> list[Site]:
    """Put each reference on its cube's grid."""
    rankings = [{year: own for year, own in ranked.items() if any(own)} for ranked in rankings]
    if not all(rankings):
        raise CubeError(
            f"A cube has no date in the model's slots, from day {slots[0][0]} to day "
            f"{slots[-1][1]} of the year. Load that season, or pass dates= to make new slots."
        )
    sites = []
    for cube, reference, ranked, own in zip(cubes, references, rankings, covariates, strict=True):
        labels = grid_labels(reference, cube.grid, label_options)
        sites.append(Site(cube, labels, InputReader(cube, bands, slots, ranked, own)))
        # Point clouds of all sites share a cell, or their heights would not mean the same.
        if labels.cell:
            label_options = replace(label_options, cell=labels.cell)
    common_units(site.labels.units for site in sites)
    return sites

"""From cubes and reference rasters to a calibrated model."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
import xarray as xr

from xchm.errors import XchmError
from xchm.imagery.cube import inspect
from xchm.imagery.slots import YEAR
from xchm.model import Model, Spec, Target
from xchm.model.spec import MOST_MEMBERS
from xchm.reference.raster import Reference, read_labels
from xchm.reference.target import check_name, settle_units
from xchm.training.sites import Site, check_alike, load_sites
from xchm.training.split import split_blocks


def fit(
    data: xr.Dataset | xr.DataArray | Sequence[xr.Dataset | xr.DataArray],
    reference: Reference | Sequence[Reference],
    *,
    target: str = "height",
    units: str | None = None,
    architecture: Literal["convlstm"] = "convlstm",
    members: int = 6,
    dates: int = 40,
    split: Literal["blocks"] = "blocks",
    max_steps: int | None = None,
    seed: int = 0,
    period: Literal["year", "all"] | None = None,
    device: str | None = None,
) -> Model:
    """Train an ensemble on every band of the cube, and calibrate it on held-out blocks.

    Parameters
    ----------
    reference
        A raster of the target, as a path or an xarray object, in any CRS and resolution, with
        holes. It is averaged onto the cube's grid. For several sites, call ``xchm.fit`` with a
        list of cubes and a list of references.
    target
        The name of the map's variable.
    units
        By default the reference's, else metres for height.
    members
        The number of networks. Their disagreement is the epistemic variance.
    dates
        The most slots that the year is cut into.
    max_steps
        Training steps a member. By default, enough to see each label 15 times, from 100 to
        10,000. A member stops sooner if it no longer improves.
    seed
        Fixes the split, the starting weights and the batches.
    period
        For a cube longer than a year: "year" pairs each calendar year with the labels, and
        "all" fills one year's slots from all years.
    device
        "cpu", "cuda" or "cuda:1". By default, a GPU if there is one.
    """
    _check_choice("architecture", architecture, "convlstm")
    _check_choice("split", split, "blocks")
    _check_range("members", members, 1, MOST_MEMBERS)
    _check_range("dates", dates, 1, YEAR)
    _check_range("max_steps", 1 if max_steps is None else max_steps, 1, 10**9)
    _check_range("seed", seed, 0, 2**63 - 1)
    check_name(target)
    sources, references = _as_list(data), _as_list(reference)
    if not sources or len(sources) != len(references):
        raise XchmError(
            f"fit needs one reference a cube; got {len(sources)} cubes and {len(references)} "
            "references."
        )
    cubes = [inspect(source) for source in sources]
    check_alike(cubes)
    labels = [read_labels(r, cube.grid) for r, cube in zip(references, cubes, strict=True)]
    units = settle_units(target, units, labels)

    from xchm.networks.ensemble import choose_device
    from xchm.training.ensemble import measure, measure_scaling, train

    chosen = choose_device(device)
    sites, slots, min_slots = load_sites(cubes, labels, int(dates), period)
    generator = np.random.default_rng(seed)
    blocks = split_blocks(sites, generator)
    scaling = measure_scaling(sites)
    described = _describe_target(target, units, blocks.training)
    seeds = generator.integers(2**31, size=members).tolist()
    networks, steps = train(blocks, scaling, described, seeds, max_steps, chosen)
    measured = measure(
        networks, blocks, scaling, described, (min_slots, len(slots)), chosen, generator
    )
    spec = Spec(
        architecture=architecture,
        members=len(networks),
        bands=tuple(cubes[0].bands),
        level="L1C" if cubes[0].level == "L1C" else "L2A",
        resolution=cubes[0].resolution,
        scaling=scaling,
        slots=slots,
        min_slots=min_slots,
        target=described,
        simulated=any(cube.simulated for cube in cubes),
        training={"seed": int(seed), "steps": steps, "block_side": blocks.side},
        **measured._asdict(),
    )
    return Model.from_networks(spec, networks)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_choice(name: str, value: Any, choice: str) -> None:
    if value != choice:
        raise XchmError(f"{name}= must be {choice!r}; got {value!r}.")


def _check_range(name: str, value: Any, low: int, high: int) -> None:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise XchmError(f"{name}= must be a whole number from {low} to {high:,}; got {value!r}.")


def _describe_target(name: str, units: str | None, sites: Sequence[Site]) -> Target:
    values = np.concatenate([site.labels[np.isfinite(site.labels)] for site in sites])
    return Target(
        name=name,
        units=units,
        definition="mean",
        mean=float(values.mean(dtype=np.float64)),
        std=float(values.std(dtype=np.float64)) or 1.0,
        non_negative=name == "height" or bool(values.min() >= 0),
    )

"""The stages of a fit: gather, split, train, measure."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from msgspec import json

from xchm.core.display import progress_bar
from xchm.core.parallel import on_cluster
from xchm.core.validation import is_height
from xchm.engines.devices import choose_device
from xchm.engines.select import NETWORKS, Ensemble, build_ensemble, rounding_ensembles
from xchm.imagery.slots import Slot
from xchm.model.model import Model
from xchm.model.spec import Spec, Target
from xchm.networks.base import Network
from xchm.networks.inputs import Scaling
from xchm.networks.registry import receptive_radius
from xchm.reference.labels import LabelOptions
from xchm.reference.quantities import common_units
from xchm.training.cache import CHECKPOINT, Cache, Gathered, gather
from xchm.training.config import HABITS, TrainingConfig
from xchm.training.dataset import Statistics, describe, familiar_imagery
from xchm.training.distributed import train
from xchm.training.evaluate import (
    BlockPredictor,
    calibrate_and_score,
    find_seams,
    needed_halo,
    threads,
    tolerates_rounding,
)
from xchm.training.sampler import CropSampler
from xchm.training.sites import EnsembleConfig, Site
from xchm.training.split import BlockSplit, SplitConfig, first_blocks, footprints, split_labels
from xchm.training.trainer import Arrays, MemberState, Schedule, TrainingJob
from xchm.uncertainty.calibration import Calibration
from xchm.uncertainty.correlogram import Correlation

_STOPPING_PIXELS = 20_000

_ROUNDING_PIXELS = 1_000


@dataclass(frozen=True, eq=False)
class Stages:
    cache: Cache
    sites: Sequence[Site]
    slots: tuple[Slot, ...]
    design: EnsembleConfig
    label_options: LabelOptions

    def run(
        self, rule: SplitConfig, recipe: TrainingConfig, seed: int, device: str | None
    ) -> Model:
        cache, sites, design, init = self.cache, self.sites, self.design, self.design.init
        generator, defaults = np.random.default_rng([seed, 1]), HABITS[design.architecture]
        if all(site.labels.slack for site in sites):
            defaults = defaults.for_rough_labels()
        data = gather(cache, sites, design.bands, self.slots)
        split = split_labels(
            cache, sites, data.patches, rule, init.spec if init else None, generator
        )
        facts = describe(cache, split)
        recipe = recipe.settled(defaults, sum(split.counts.values()), facts.density, bool(init))
        job = TrainingJob(
            architecture=design.architecture,
            batches=CropSampler(split.counts, len(design.bands), recipe, defaults),
            validation=first_blocks(split.validation, _STOPPING_PIXELS),
            scaling=(scaling := init.spec.scaling if init else facts.scaling),
            target=self._target(facts),
            percentiles=facts.percentiles,
            tuning=bool(init),
            device=device,
        )
        starts = self._starts(generator.integers(2**31, size=design.members).tolist(), recipe)
        identity = self._identity(job, data)
        names = [f"{identity}-{i}-{start.seed}{CHECKPOINT}" for i, start in enumerate(starts)]
        members = train(job, cache, starts, names)
        weights = [member.kept for member in members]
        measured = measure(job, cache, weights, split, (data.min_slots, len(self.slots)), generator)
        trained_on, calibrated_on = footprints(cache, sites, data.patches, split)
        spec = Spec(
            architecture=design.architecture,
            members=design.members,
            bands=design.bands,
            level="L1C" if sites[0].cube.level == "L1C" else "L2A",
            resolution=sites[0].cube.resolution,
            scaling=scaling,
            slots=self.slots,
            min_slots=data.min_slots,
            target=job.target,
            familiar=familiar_imagery(cache, split.counts, data.min_slots),
            simulated=any(site.cube.simulated for site in sites),
            training={
                "seed": seed,
                "init": init and init.identity,
                "split": split.kind,
                "block_side": split.side,
                "buffer": split.buffer,
                "labels": int(sum(split.counts.values())),
                "steps": [member.schedule.step for member in members],
                **asdict(recipe),
            },
            trained_on=init.spec.trained_on | trained_on if init else trained_on,
            calibrated_on=calibrated_on,
            **measured._asdict(),
        )
        for name in names:
            (cache.folder / name).unlink()
        return Model.from_members(spec, weights)

    def _target(self, facts: Statistics) -> Target:
        label_options, labels = self.label_options, [site.labels for site in self.sites]
        name, units = label_options.target, common_units(found.units for found in labels)
        mean, std, floor = facts.mean, facts.std, is_height(name) or facts.lowest >= 0
        old = self.design.init and self.design.init.spec.target
        if old and old.name == name and units in (None, old.units):
            units, mean, std, floor = old.units, old.mean, old.std, floor and old.non_negative
        cell = next((float(found.cell) for found in labels if found.cell), None)
        rh = next((found.rh for found in labels if found.rh is not None), None)
        ceiling = None if label_options.ceiling is None else float(label_options.ceiling)
        return Target(name, units, label_options.aggregate, mean, std, floor, ceiling, cell, rh)

    def _starts(self, seeds: list[int], recipe: TrainingConfig) -> list[MemberState]:
        kind, init = NETWORKS[self.design.architecture], self.design.init
        if init:
            weights = [init.members()[i % init.spec.members] for i in range(len(seeds))]
        else:
            weights = [kind.starting_weights(len(self.design.bands), seed) for seed in seeds]
        pairs = zip(seeds, weights, strict=True)
        return [MemberState(seed, Schedule.of(recipe.max_steps), start) for seed, start in pairs]

    def _identity(self, job: TrainingJob, data: Gathered) -> str:
        """Of all that the weights depend on, so that only the same fit finds a checkpoint."""
        init, batches = self.design.init, job.batches
        facts = job.architecture, batches.recipe, batches.defaults, job.target, self.slots
        digest = hashlib.sha256(json.encode([version("xchm"), init and init.identity, *facts]))
        digest.update(data.digest.encode())
        for patch in data.patches:
            digest.update(patch.days.tobytes())
            for part in "training", "validation":
                digest.update(patch.load(self.cache, part).data)
        return digest.hexdigest()[:32]


class Measured(NamedTuple):
    halo: int
    tolerates_half: bool
    calibration: Calibration
    correlation: Correlation
    scores: dict[str, dict[str, float]]


def exact_ensemble(networks: Sequence[Network], scaling: Scaling, device: str | None) -> Ensemble:
    """It runs in this process, which may lack the GPUs of its cluster."""
    here = choose_device(None if on_cluster() and device != "cpu" else device)
    return build_ensemble(networks, scaling, here, half=False)


def measure(
    job: TrainingJob,
    cache: Cache,
    members: Sequence[Arrays],
    split: BlockSplit,
    slots: tuple[int, int],
    generator: np.random.Generator,
) -> Measured:
    """``slots`` is the fewest that a pixel may fill, and their number."""

    def networks() -> list[Network]:
        return [NETWORKS[job.architecture].from_weights(weights) for weights in members]

    full = receptive_radius(job.architecture, slots[1])
    with progress_bar("Calibrating", total=3, unit="stage") as bar, threads() as map:
        ensemble = exact_ensemble(networks(), job.scaling, job.device)
        seams = find_seams(cache, ensemble, job.target, split.validation, map)
        bar.update()
        predictor = BlockPredictor(
            cache, ensemble, job.target, needed_halo(seams, full, np.asarray), map
        )
        calibration, correlation, scores = calibrate_and_score(
            predictor, split, slots[0], generator
        )
        bar.update()
        engines = ensemble, *rounding_ensembles(networks(), job.scaling)
        exact, *rough = (BlockPredictor(cache, engine, job.target, 2, map) for engine in engines)
        blocks = first_blocks(split.validation, _ROUNDING_PIXELS)
        tolerates_half = tolerates_rounding(exact, rough, blocks, calibration)
        bar.update()
    halo = needed_halo(seams, full, calibration)
    return Measured(halo, tolerates_half, calibration, correlation, scores)

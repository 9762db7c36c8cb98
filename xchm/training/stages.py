"""The stages of a fit: gather, split, train, measure."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version

import numpy as np
from msgspec import json

from xchm.imagery.slots import Slot
from xchm.model import Model, Spec, Target
from xchm.names import is_height
from xchm.networks.architectures import NETWORKS
from xchm.reference.reading import Reading
from xchm.reference.units import common_units
from xchm.training.batches import Batches
from xchm.training.blocks import first_blocks
from xchm.training.cache import CHECKPOINT, Cache
from xchm.training.ensemble import train
from xchm.training.familiar import familiar_imagery
from xchm.training.measure import measure
from xchm.training.member import Job
from xchm.training.patches import Gathered, gather
from xchm.training.plan import Design
from xchm.training.progress import Progress
from xchm.training.recipe import HABITS, Recipe
from xchm.training.rule import Rule
from xchm.training.schedule import Schedule
from xchm.training.sites import Site
from xchm.training.split import footprints, split_labels
from xchm.training.statistics import Statistics, describe

_STOPPING_PIXELS = 20_000


@dataclass(frozen=True, eq=False)
class Stages:
    cache: Cache
    sites: Sequence[Site]
    slots: tuple[Slot, ...]
    design: Design
    reading: Reading

    def run(self, rule: Rule, recipe: Recipe, seed: int, device: str | None) -> Model:
        cache, sites, design, init = self.cache, self.sites, self.design, self.design.init
        generator, habits = np.random.default_rng([seed, 1]), HABITS[design.architecture]
        if all(site.labels.slack for site in sites):
            habits = habits.for_rough_labels()
        data = gather(cache, sites, design.bands, self.slots)
        split = split_labels(
            cache, sites, data.patches, rule, init.spec if init else None, generator
        )
        facts = describe(cache, split)
        recipe = recipe.settled(habits, sum(split.counts.values()), facts.density, bool(init))
        job = Job(
            architecture=design.architecture,
            batches=Batches(split.counts, len(design.bands), recipe, habits),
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
        reading, labels = self.reading, [site.labels for site in self.sites]
        name, units = reading.target, common_units(found.units for found in labels)
        mean, std, floor = facts.mean, facts.std, is_height(name) or facts.lowest >= 0
        old = self.design.init and self.design.init.spec.target
        if old and old.name == name and units in (None, old.units):
            units, mean, std, floor = old.units, old.mean, old.std, floor and old.non_negative
        cell = next((float(found.cell) for found in labels if found.cell), None)
        rh = next((found.rh for found in labels if found.rh is not None), None)
        ceiling = None if reading.ceiling is None else float(reading.ceiling)
        return Target(name, units, reading.aggregate, mean, std, floor, ceiling, cell, rh)

    def _starts(self, seeds: list[int], recipe: Recipe) -> list[Progress]:
        kind, init = NETWORKS[self.design.architecture], self.design.init
        if init:
            weights = [init.members()[i % init.spec.members] for i in range(len(seeds))]
        else:
            weights = [kind.starting_weights(len(self.design.bands), seed) for seed in seeds]
        pairs = zip(seeds, weights, strict=True)
        return [Progress(seed, Schedule.of(recipe.max_steps), start) for seed, start in pairs]

    def _identity(self, job: Job, data: Gathered) -> str:
        """Of all that the weights depend on, so that only the same fit finds a checkpoint."""
        init, batches = self.design.init, job.batches
        facts = job.architecture, batches.recipe, batches.habits, job.target, self.slots
        digest = hashlib.sha256(json.encode([version("xchm"), init and init.identity, *facts]))
        digest.update(data.digest.encode())
        for patch in data.patches:
            digest.update(patch.days.tobytes())
            for part in "training", "validation":
                digest.update(patch.load(self.cache, part).data)
        return digest.hexdigest()[:32]

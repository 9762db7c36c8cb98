"""A learner turns a dataset into members that predict. Ours trains an ensemble of networks."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import json

from xchm.engines.select import rounding_ensembles
from xchm.errors import XchmError
from xchm.imagery.sensors import Covariate
from xchm.model.file import check_storable
from xchm.networks.base import weights_of
from xchm.networks.registry import ARCHITECTURES, NetworkFactory, find_architecture
from xchm.training.cache import CHECKPOINT, Part
from xchm.training.config import TrainingConfig
from xchm.training.dataset import TrainingDataset
from xchm.training.distributed import train_members
from xchm.training.evaluate import Predictors, exact_ensemble
from xchm.training.optim import Arrays
from xchm.training.sampler import CropSampler
from xchm.training.sites import EnsembleConfig
from xchm.training.split import first_blocks
from xchm.training.trainer import MemberState, Schedule, TrainingJob

_STOPPING_PIXELS = 20_000


class Learned(NamedTuple):
    """What a learner gives: each member's weights, and the ways to run them.

    ``record`` says how they were trained, and ``package`` defines their architecture.
    ``checkpoints`` are removed when the whole fit has succeeded.
    """

    members: list[Arrays]
    predictors: Predictors
    record: dict[str, Any]
    package: str | None
    checkpoints: list[Path]


class Learner(Protocol):
    def learn(self, dataset: TrainingDataset, generator: np.random.Generator) -> Learned:
        """Learn from the training labels, and stop by the validation labels. Read no test label."""


class NetworkLearner:
    """Trains each member from its own seed, and resumes from checkpoints in the cache."""

    def __init__(
        self,
        ensemble: EnsembleConfig,
        layers: list[Covariate],
        config: TrainingConfig,
        device: str | None,
    ) -> None:
        """Check the network now, before any imagery is read."""
        self.ensemble, self.config, self.device = ensemble, config, device
        # Each covariate brings one more channel, for its validity mask.
        channels = len(ensemble.bands) + sum(len(found.channels) + 1 for found in layers)
        architecture = find_architecture(ensemble.architecture)
        self.factory = NetworkFactory(architecture, channels, 2, ensemble.config)
        is_ours = ensemble.architecture in ARCHITECTURES
        if ensemble.config or not is_ours:
            self.factory.check()
            check_storable([*weights_of(self.factory.from_seed(0)).values()] * ensemble.members)
        if config.loss == "mse" and not is_ours:
            raise XchmError(f"loss='mse' is only for {ARCHITECTURES}. Use 'nll' or 'weighted'.")

    def learn(self, dataset: TrainingDataset, generator: np.random.Generator) -> Learned:
        job, split = self._job(dataset), dataset.split
        seeds = generator.integers(2**31, size=self.ensemble.members).tolist()
        schedule = Schedule.of(job.config.max_steps)
        starts = [
            MemberState(seed, schedule, self._starting_weights(number, seed))
            for number, seed in enumerate(seeds)
        ]
        identity = self._identity(job, dataset)
        names = [f"{identity}-{number}-{seed}{CHECKPOINT}" for number, seed in enumerate(seeds)]
        members = train_members(job, dataset.cache, starts, names)
        weights = [member.best_weights for member in members]
        record = {
            "split": split.kind,
            "block_side": split.side,
            "buffer": split.buffer,
            "labels": int(sum(split.counts.values())),
            "steps": [member.schedule.step for member in members],
            **asdict(job.config),
        }
        checkpoints = [dataset.cache.folder / name for name in names]
        predictors = self._predictors(weights, dataset)
        return Learned(weights, predictors, record, self.factory.package, checkpoints)

    def _job(self, dataset: TrainingDataset) -> TrainingJob:
        defaults, split = self.factory.training_defaults, dataset.split
        if all(site.labels.slack for site in dataset.sites):
            # Labels of doubtful position are soon learnt by heart, and need true surroundings.
            defaults = replace(defaults, epochs=defaults.epochs / 4, pasted=0.0)
        is_fine_tuning, labels = self.ensemble.init is not None, sum(split.counts.values())
        config = self.config.completed(defaults, labels, dataset.density, is_fine_tuning)
        return TrainingJob(
            factory=self.factory,
            config=config,
            sampler=CropSampler(split.counts, dataset.scalings, config, defaults),
            validation=first_blocks(split.validation, _STOPPING_PIXELS),
            scalings=dataset.scalings,
            target=dataset.target,
            percentiles=dataset.percentiles,
            is_fine_tuning=is_fine_tuning,
            device=self.device,
        )

    def _starting_weights(self, member: int, seed: int) -> Arrays:
        if init := self.ensemble.init:
            return init.members()[member % init.spec.members]
        return weights_of(self.factory.from_seed(seed))

    def _identity(self, job: TrainingJob, dataset: TrainingDataset) -> str:
        """Hash all that the weights depend on, so that only the same fit finds a checkpoint."""
        ensemble, init = self.ensemble, self.ensemble.init
        network = ensemble.architecture, ensemble.config, repr(self.factory.from_seed(0))
        facts = network, job.config, job.sampler.defaults, job.target, dataset.inputs
        digest = hashlib.sha256(json.encode([version("xchm"), init and init.identity, *facts]))
        digest.update(dataset.cached.digest.encode())
        for patch in dataset.cached.patches:
            digest.update(patch.days.tobytes())
            for part in Part.TRAINING, Part.VALIDATION:
                digest.update(patch.load(dataset.cache, part).data)
        return digest.hexdigest()[:32]

    def _predictors(self, weights: Sequence[Arrays], dataset: TrainingDataset) -> Predictors:
        def networks() -> list[Any]:
            return list(map(self.factory.from_weights, weights))

        first = self.factory.from_weights(weights[0])
        return Predictors(
            exact=exact_ensemble(networks(), dataset.scalings, self.device),
            rounding=rounding_ensembles(networks(), dataset.scalings),
            receptive_radius=first.receptive_radius,
            radius_per_date=getattr(first, "radius_per_date", 0),
        )

"""Train one member of the ensemble, in intervals of a few seconds that end with a checkpoint.

Where an interval ends has no effect on the weights.
"""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from xchm.engines.devices import choose_device, one_thread, true_float32, with_fallback
from xchm.engines.select import build_ensemble
from xchm.mapping.scheduling import assign_device
from xchm.model.file import checksum
from xchm.model.spec import Target
from xchm.networks.base import weights_of
from xchm.networks.inputs import Scalings
from xchm.networks.registry import NetworkFactory
from xchm.training.cache import Cache
from xchm.training.config import TrainingConfig
from xchm.training.evaluate import BlockPredictor
from xchm.training.optim import Arrays, TrainingStep, tall_weights
from xchm.training.sampler import CropSampler
from xchm.training.split import Block

INTERVAL_SECONDS = 2.0
_CHECKS, _PATIENCE, _LEAST_INTERVAL = 12, 4, 25
_STOPPING_HALO = 4
# By what share two equally good networks may differ on one block, and on one label.
_BLOCK_NOISE, _LABEL_NOISE = 0.1, 1.0
_GROUPS = "weights", "best_weights", "optimisers"


@dataclass(frozen=True, eq=False)
class TrainingJob:
    """What the members share. The starting weights of fine-tuning are validated too."""

    factory: NetworkFactory
    config: TrainingConfig
    sampler: CropSampler
    validation: Sequence[Block]
    scalings: Scalings
    target: Target
    percentiles: np.ndarray
    is_fine_tuning: bool
    device: str | None


def train_interval(job: TrainingJob, cache: Cache, state: MemberState) -> MemberState:
    """Train a member for a few seconds on one core or GPU, and give its new state."""
    # Fading gradients become denormal, which some processors handle very slowly.
    torch.set_flush_denormal(True)
    try:
        with assign_device(job.device) as name, one_thread(), true_float32(), torch.enable_grad():
            run = partial(_run, job, cache, state)
            return with_fallback(choose_device(name), run, _has_finite_weights)
    finally:
        torch.set_flush_denormal(False)


def _has_finite_weights(state: MemberState) -> bool:
    return all(np.isfinite(weight).all() for weight in state.weights.values())


def _run(job: TrainingJob, cache: Cache, state: MemberState, device: torch.device) -> MemberState:
    config, schedule, best = job.config, copy.copy(state.schedule), state.best_weights
    network = job.factory.from_weights(state.weights).to(device)
    step = TrainingStep(network, config, job.scalings, state.optimisers)

    def validate() -> Arrays:
        """Give the weights to keep: these, or else the best so far."""
        weights = weights_of(network)
        errors = _validation_errors(job, cache, weights, device)
        if config.loss == "mse":  # It leaves the variance untrained, so that is one number.
            weights["output.weight"][1] = 0
            weights["output.bias"][1] = np.log(np.mean((errors / job.target.std) ** 2) + 1e-9)
        noise = _BLOCK_NOISE / len(job.validation) ** 0.5 + _LABEL_NOISE / len(errors) ** 0.5
        return weights if schedule.report(float(np.abs(errors).mean()), noise) else best

    if job.is_fine_tuning and not schedule.step:
        best = validate()
    deadline = time.perf_counter() + INTERVAL_SECONDS
    while True:
        batch = job.sampler.draw(cache, np.random.default_rng([state.seed, schedule.step]))
        labels = (batch.labels - job.target.mean) / job.target.std
        log_weights = tall_weights(batch.labels, job.percentiles, config.balance)
        step(schedule.rate if config.decay else 1.0, batch.inputs, labels, log_weights)
        schedule.step += 1
        if schedule.is_due:
            best = validate()
        if schedule.is_over or time.perf_counter() > deadline:
            optimisers = step.optimisers.state()
            return MemberState(state.seed, schedule, weights_of(network), best, optimisers)


def _validation_errors(
    job: TrainingJob, cache: Cache, weights: Arrays, device: torch.device
) -> np.ndarray:
    ensemble = build_ensemble([job.factory.from_weights(weights)], job.scalings, device, half=False)
    predict = BlockPredictor(cache, ensemble, job.target, _STOPPING_HALO)
    with np.errstate(invalid="ignore", over="ignore"):  # A network may have diverged.
        estimate, _, labels = predict(job.validation)
        return estimate - labels


class Schedule(Struct):
    """The learning rate. It falls to zero at the last step, or soon after validation stalls."""

    planned: int
    last: int
    cooling: float
    step: int = 0
    best: float | None = None
    stalled: int = 0

    @classmethod
    def of(cls, steps: int) -> Schedule:
        return cls(steps, steps, 0.7 * steps)

    @property
    def interval(self) -> int:
        return max(self.planned // _CHECKS, _LEAST_INTERVAL)

    @property
    def is_due(self) -> bool:
        """Whether it is time to validate."""
        return self.step % self.interval == 0 or self.is_over

    @property
    def is_over(self) -> bool:
        return self.step >= self.last

    @property
    def rate(self) -> float:
        warming, cooling = (
            (self.step + 1) / (0.05 * self.planned),
            (self.last - self.step) / self.cooling,
        )
        return min(warming, 1, cooling)

    def report(self, error: float, noise: float) -> bool:
        """Take a validation error, and say whether these weights are the ones to keep.

        A later network is kept unless it is worse than the best by more than the share ``noise``:
        among near ties, a few blocks would only pick the luckiest.
        """
        good = error <= (error if self.best is None else self.best * (1 + noise)) < float("inf")
        if good:
            self.best = error if self.best is None else min(self.best, error)
        self.stalled = 0 if good else self.stalled + 1
        if self.stalled == _PATIENCE and self.step + self.interval < self.last:
            self.cooling = self.interval / self.rate
            self.last = self.step + self.interval
        return good


@dataclass(frozen=True, eq=False)
class MemberState:
    """All that a member needs to go on training. ``best_weights`` are the last to validate well."""

    seed: int
    schedule: Schedule
    weights: Arrays
    best_weights: Arrays = field(default_factory=dict)
    optimisers: Arrays = field(default_factory=dict)

    def save(self, path: Path) -> None:
        arrays = {f"{g}/{name}": a for g in _GROUPS for name, a in getattr(self, g).items()}
        text = msgspec.json.encode(self.schedule)
        metadata = {"schedule": text.decode(), "sha256": checksum(text, arrays)}
        path.write_bytes(save(arrays, metadata))

    def resumed(self, path: Path) -> MemberState:
        """Give the checkpoint's state, if there is one and no power cut has damaged it."""
        try:
            with safe_open(path, "numpy") as file:
                arrays = {key: file.get_tensor(key) for key in file.offset_keys()}
                metadata = file.metadata()
        except FileNotFoundError, SafetensorError:
            return self
        if checksum(metadata["schedule"].encode(), arrays) != metadata["sha256"]:
            return self
        groups: dict[str, Arrays] = {group: {} for group in _GROUPS}
        for key, values in arrays.items():
            group, name = key.split("/", 1)
            groups[group][name] = values
        schedule = msgspec.json.decode(metadata["schedule"], type=Schedule)
        return MemberState(self.seed, schedule, **groups)

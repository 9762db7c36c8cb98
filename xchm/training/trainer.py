"""Train one member of the ensemble, in intervals that end with a checkpoint."""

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
from xchm.engines.select import NETWORKS, build_ensemble
from xchm.mapping.scheduling import assign_device
from xchm.model.file import checksum
from xchm.model.spec import Target
from xchm.networks.inputs import Scaling
from xchm.training.cache import Cache
from xchm.training.evaluate import BlockPredictor
from xchm.training.optim import TrainingStep, tall_weights
from xchm.training.sampler import CropSampler
from xchm.training.split import Block

_CHECKS = 12
_PATIENCE = 4
_LEAST_INTERVAL = 25


Arrays = dict[str, np.ndarray]
_GROUPS = "weights", "kept", "optimisers"

INTERVAL_SECONDS = 2.0
_STOPPING_HALO = 4
# By what share two equally good networks may differ on one block, and on one label.
_BLOCK_NOISE, _LABEL_NOISE = 0.1, 1.0


class Schedule(Struct):
    """Warm up, hold, and cool to zero: at the last step, or soon after validation stalls."""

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
        """For a check on the validation blocks."""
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
    """``kept`` are the weights that validated well last."""

    seed: int
    schedule: Schedule
    weights: Arrays
    kept: Arrays = field(default_factory=dict)
    optimisers: Arrays = field(default_factory=dict)

    def save(self, path: Path) -> None:
        arrays = {f"{g}/{name}": a for g in _GROUPS for name, a in getattr(self, g).items()}
        text = msgspec.json.encode(self.schedule)
        path.write_bytes(
            save(arrays, {"schedule": text.decode(), "sha256": checksum(text, arrays)})
        )

    def resumed(self, path: Path) -> MemberState:
        """As the checkpoint has it, if there is one and no power cut has torn it."""
        try:
            with safe_open(path, "numpy") as file:
                arrays, facts = (
                    {key: file.get_tensor(key) for key in file.offset_keys()},
                    file.metadata(),
                )
        except FileNotFoundError, SafetensorError:
            return self
        if checksum(facts["schedule"].encode(), arrays) != facts["sha256"]:
            return self
        groups: dict[str, Arrays] = {group: {} for group in _GROUPS}
        for key, values in arrays.items():
            group, name = key.split("/")
            groups[group][name] = values
        return MemberState(
            self.seed, msgspec.json.decode(facts["schedule"], type=Schedule), **groups
        )


@dataclass(frozen=True, eq=False)
class TrainingJob:
    """What the members share. ``tuning`` says that their starting weights are worth a check."""

    architecture: str
    batches: CropSampler
    validation: Sequence[Block]
    scaling: Scaling
    target: Target
    percentiles: np.ndarray
    tuning: bool
    device: str | None


def train_interval(job: TrainingJob, cache: Cache, progress: MemberState) -> MemberState:
    # Fading gradients become denormal, which some processors handle very slowly.
    torch.set_flush_denormal(True)
    try:
        with assign_device(job.device) as name, one_thread(), true_float32(), torch.enable_grad():
            run = partial(_run, job, cache, progress)
            return with_fallback(choose_device(name), run, _has_finite_weights)
    finally:
        torch.set_flush_denormal(False)


def _has_finite_weights(progress: MemberState) -> bool:
    return all(np.isfinite(weight).all() for weight in progress.weights.values())


def _run(
    job: TrainingJob, cache: Cache, progress: MemberState, device: torch.device
) -> MemberState:
    recipe, schedule, kept = job.batches.recipe, copy.copy(progress.schedule), progress.kept
    network = NETWORKS[job.architecture].from_weights(progress.weights).to(device)
    step = TrainingStep(network, recipe, job.scaling, progress.optimisers)

    def check() -> Arrays:
        weights = network.weights()
        errors = _errors(job, cache, weights, device)
        if recipe.loss == "mse":  # It leaves the variance untrained, so that is one number.
            weights["output.weight"][1] = 0
            weights["output.bias"][1] = np.log(np.mean((errors / job.target.std) ** 2) + 1e-9)
        noise = _BLOCK_NOISE / len(job.validation) ** 0.5 + _LABEL_NOISE / len(errors) ** 0.5
        return weights if schedule.report(float(np.abs(errors).mean()), noise) else kept

    if job.tuning and not schedule.step:
        kept = check()
    deadline = time.perf_counter() + INTERVAL_SECONDS
    while True:
        batch = job.batches.draw(cache, np.random.default_rng([progress.seed, schedule.step]))
        labels = (batch.labels - job.target.mean) / job.target.std
        emphasis = tall_weights(batch.labels, job.percentiles, recipe.balance)
        step(schedule.rate if recipe.decay else 1.0, batch.pixels, batch.days, labels, emphasis)
        schedule.step += 1
        if schedule.is_due:
            kept = check()
        if schedule.is_over or time.perf_counter() > deadline:
            state = step.optimisers.state()
            return MemberState(progress.seed, schedule, network.weights(), kept, state)


def _errors(job: TrainingJob, cache: Cache, weights: Arrays, device: torch.device) -> np.ndarray:
    network = NETWORKS[job.architecture].from_weights(weights)
    ensemble = build_ensemble([network], job.scaling, device, half=False)
    with np.errstate(invalid="ignore", over="ignore"):  # A network may have diverged.
        estimate, _, labels = BlockPredictor(cache, ensemble, job.target, _STOPPING_HALO)(
            job.validation
        )
        return estimate - labels

"""Train one member for a few seconds. Where a leg ends has no effect on the weights."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from xchm.mapping.devices import borrowed
from xchm.model import Target
from xchm.networks.architectures import NETWORKS, build_ensemble
from xchm.networks.devices import choose_device, true_float32, with_fallback
from xchm.networks.scaling import Scaling
from xchm.networks.threads import one_thread
from xchm.training.batches import Batches
from xchm.training.blocks import Block
from xchm.training.cache import Cache
from xchm.training.holdout import Predictor
from xchm.training.losses import tall_weights
from xchm.training.progress import Arrays, Progress
from xchm.training.step import Stepper

LEG_SECONDS = 2.0
_STOPPING_HALO = 4
# By what share two equally good networks may differ on one block, and on one label.
_BLOCK_NOISE, _LABEL_NOISE = 0.1, 1.0


@dataclass(frozen=True, eq=False)
class Job:
    """What the members share. ``tuning`` says that their starting weights are worth a check."""

    architecture: str
    batches: Batches
    validation: Sequence[Block]
    scaling: Scaling
    target: Target
    percentiles: np.ndarray
    tuning: bool
    device: str | None


def run_leg(job: Job, cache: Cache, progress: Progress) -> Progress:
    # Fading gradients become denormal, which some processors handle very slowly.
    torch.set_flush_denormal(True)
    try:
        with borrowed(job.device) as name, one_thread(), true_float32(), torch.enable_grad():
            run = partial(_run, job, cache, progress)
            return with_fallback(choose_device(name), run, _has_finite_weights)
    finally:
        torch.set_flush_denormal(False)


def _has_finite_weights(progress: Progress) -> bool:
    return all(np.isfinite(weight).all() for weight in progress.weights.values())


def _run(job: Job, cache: Cache, progress: Progress, device: torch.device) -> Progress:
    recipe, schedule, kept = job.batches.recipe, copy.copy(progress.schedule), progress.kept
    network = NETWORKS[job.architecture].from_weights(progress.weights).to(device)
    step = Stepper(network, recipe, job.scaling, progress.optimisers)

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
    deadline = time.perf_counter() + LEG_SECONDS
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
            return Progress(progress.seed, schedule, network.weights(), kept, state)


def _errors(job: Job, cache: Cache, weights: Arrays, device: torch.device) -> np.ndarray:
    network = NETWORKS[job.architecture].from_weights(weights)
    ensemble = build_ensemble([network], job.scaling, device, half=False)
    with np.errstate(invalid="ignore", over="ignore"):  # A network may have diverged.
        estimate, _, labels = Predictor(cache, ensemble, job.target, _STOPPING_HALO)(job.validation)
        return estimate - labels

"""Train one member of the ensemble."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from xchm.errors import XchmError
from xchm.model import Target
from xchm.networks.convlstm import ConvLSTM, gaussian_nll
from xchm.networks.cpu.training import Trainer
from xchm.networks.scaling import Scaling, standardise
from xchm.training.batches import CROPS, SIDE, Batches
from xchm.training.muon import Muon

_EPOCHS = 15
_DEFAULT_STEPS = 100, 10_000
_RATE = 3e-3
_WEIGHT_DECAY = 0.01
_BETA = 0.5
_CHECKS = 12
_PATIENCE = 4


def default_steps(labelled_pixels: int) -> int:
    return int(np.clip(_EPOCHS * labelled_pixels / (CROPS * SIDE**2), *_DEFAULT_STEPS))


class Schedule:
    """Warm up, hold, and cool to zero: at the last step, or soon after validation stalls."""

    def __init__(self, steps: int) -> None:
        self.planned = self.last = steps
        self.interval = max(steps // _CHECKS, 25)
        self.best = np.inf
        self._stalled = 0
        self._cooling = 0.7 * steps

    def rate(self, step: int) -> float:
        return min((step + 1) / (0.05 * self.planned), 1, (self.last - step) / self._cooling)

    def report(self, steps_done: int, error: float) -> bool:
        """Take a validation error, and say whether it is the best so far."""
        improved = error < self.best
        self.best = min(self.best, error)
        self._stalled = 0 if improved else self._stalled + 1
        if self._stalled == _PATIENCE and steps_done + self.interval < self.last:
            self._cooling = self.interval / self.rate(steps_done)
            self.last = steps_done + self.interval
        return improved


@dataclass(frozen=True, eq=False)
class Job:
    """What the members share. ``validate`` gives a network's held-out error."""

    batches: Batches
    scaling: Scaling
    target: Target
    steps: int
    device: torch.device
    validate: Callable[[ConvLSTM], float]
    advance: Callable[[int], None]


def train_member(job: Job, seed: int) -> tuple[ConvLSTM, int]:
    """The weights that validated best, and the number of steps run."""
    generator = np.random.default_rng([seed, 1])
    network = ConvLSTM.from_seed(len(job.scaling[0]), seed).to(job.device)
    forward = Trainer(network) if job.device.type == "cpu" else network
    kernels = [network.features.weight, network.gates.weight, network.head.weight]
    others = [p for p in network.parameters() if all(p is not kernel for kernel in kernels)]
    optimisers = Muon(kernels, _RATE, _WEIGHT_DECAY), torch.optim.Adam(others, _RATE, (0.9, 0.99))
    schedule, best, step = Schedule(job.steps), None, 0
    while step < schedule.last:
        pixels, labels = (
            torch.from_numpy(part).to(job.device) for part in job.batches.draw(generator)
        )
        output = forward(*standardise(pixels, job.scaling))
        network.zero_grad()
        gaussian_nll(output, (labels - job.target.mean) / job.target.std, _BETA).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = _RATE * schedule.rate(step)
            optimiser.step()
        step += 1
        job.advance(1)
        if step % schedule.interval == 0 or step == schedule.last:
            snapshot = copy.deepcopy(network)
            if schedule.report(step, job.validate(snapshot)):
                best = snapshot
    job.advance(job.steps - step)
    if best is None:
        raise XchmError("Training diverged. Check the reference for extreme values.")
    return best, step

"""One step of training, its loss and its optimisers.

On a GPU nothing in a step waits, so the next batch is drawn meanwhile.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xchm.engines.devices import exclusive
from xchm.engines.pytorch import upload
from xchm.engines.select import trainable
from xchm.networks.inputs import InputTile, Scalings, scalings_on, standardise
from xchm.training.config import TrainingConfig

Arrays = dict[str, np.ndarray]

_RAREST = 0.02
_NO_WEIGHT = -1e30

_MOMENTUM = 0.9


class TrainingStep:
    """Changes a network by one batch. ``state`` is that of the optimisers, from earlier steps."""

    def __init__(
        self, network: nn.Module, config: TrainingConfig, scalings: Scalings, state: Arrays
    ) -> None:
        self.device, self.loss = next(network.parameters()).device, config.loss
        self.forward, self.optimisers = (
            trainable(network.train()),
            Optimisers(network, config, state),
        )
        self.scalings = scalings_on(self.device, scalings)

    def __call__(
        self, share: float, inputs: InputTile, labels: np.ndarray, log_weights: np.ndarray
    ) -> None:
        """Step at this share of the learning rate. The labels must be standardised."""
        send = partial(upload, device=self.device)
        with exclusive(self.device):
            output = self.forward(
                *standardise(inputs.apply(send), self.scalings), send(inputs.days)
            )
            loss(self.loss, output, send(labels), send(log_weights)).backward()
            self.optimisers.step(share)


def loss(kind: str, output: Tensor, labels: Tensor, log_weights: Tensor) -> Tensor:
    """Average the loss over the pixels whose label is not NaN. "nll" is the paper's eq. 1.

    The plain likelihood learns to neglect pixels that it finds hard, so "weighted" weights each
    by its σ (Seitzer et al. 2022, arXiv:2203.09168).
    """
    known = labels.isfinite()  # Masked, not selected: a GPU would have to report how many.
    mean, log_variance = output.where(known[:, None], 0).unbind(1)
    losses = (labels.where(known, 0) - mean).square()
    if kind != "mse":
        losses = 0.5 * (losses * (-log_variance).exp() + log_variance)
    if kind == "weighted":
        log_weights = log_weights + 0.5 * log_variance.detach()
    return losses.flatten() @ log_weights.where(known, _NO_WEIGHT).flatten().softmax(0)


def tall_weights(labels: np.ndarray, percentiles: np.ndarray, balance: float) -> np.ndarray:
    """Give the log of (the share of labels that are taller) ** -balance, flat below the median.

    >>> np.exp(tall_weights(np.array([0.0, 50, 90, 100]), np.arange(101), 1)).round()
    array([ 2.,  2., 10., 50.], dtype=float32)
    """
    taller = 1 - np.searchsorted(percentiles, labels) / 100
    return (-balance * np.log(taller.clip(_RAREST, 0.5))).astype(np.float32)


class Optimisers:
    """The optimisers of one network, with their state as plain arrays."""

    def __init__(self, network: nn.Module, config: TrainingConfig, state: Arrays) -> None:
        self.parameters, self.config = list(network.parameters()), config
        rate, decay = config.learning_rate, config.weight_decay or 0.0
        self.parts: list[torch.optim.Optimizer]
        if config.optimizer == "muon":
            # Muon is for matrices that mix many channels into many.
            wide = [p for p in self.parameters if p.ndim > 1 and min(len(p), p[0].numel()) > 4]
            others = [p for p in self.parameters if all(p is not kernel for kernel in wide)]
            self.parts = [Muon(wide, rate, decay)] if wide else []
            if others:
                self.parts.append(torch.optim.Adam(others, rate, (0.9, 0.99)))
        else:
            kind = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}[config.optimizer]
            self.parts = [kind(self.parameters, rate, weight_decay=decay)]
        nested: Any = defaultdict(lambda: defaultdict(dict))
        for key, values in state.items():
            part, parameter, name = key.split(".")
            nested[int(part)][int(parameter)][name] = torch.tensor(values)
        for part, found in nested.items():
            self.parts[int(part)].load_state_dict(
                self.parts[int(part)].state_dict() | {"state": found}
            )

    def step(self, share: float) -> None:
        """Step at this share of the learning rate."""
        if self.config.optimizer == "muon":
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        for optimiser in self.parts:
            optimiser.param_groups[0]["lr"] = self.config.learning_rate * share
            optimiser.step()
            optimiser.zero_grad()

    def state(self) -> Arrays:
        return {
            f"{part}.{parameter}.{name}": np.array(values.cpu().numpy(), order="C")
            for part, optimiser in enumerate(self.parts)
            for parameter, found in optimiser.state_dict()["state"].items()
            for name, values in found.items()
        }


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value near 1, by five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide = wide / (wide.norm() + 1e-7)
    # Each step multiplies by a polynomial of the Gram matrix, so all can be taken on that.
    gram, total = wide @ wide.T, None
    for step in range(5):
        factor = gram.addmm(gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal().add_(3.4445)
        total = factor if total is None else factor @ total
        if step < 4:
            gram = factor @ gram @ factor
    return (total @ wide).T if tall else total @ wide


class Muon(torch.optim.Optimizer):
    """The Muon optimiser for convolutions (Jordan et al. 2024; scaled as in arXiv:2502.16982).

    PyTorch's own takes only matrices, and iterates in bfloat16, which processors without those
    instructions run fifty times slower.
    """

    def __init__(self, kernels: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
                momentum.lerp_(kernel.grad, 1 - _MOMENTUM)
                direction = orthogonalise(kernel.grad.lerp(momentum, _MOMENTUM).flatten(1))
                # This makes a step as large as Adam's at the same rate.
                rate = group["lr"] * 0.2 * max(direction.shape) ** 0.5
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(direction.reshape(kernel.shape), alpha=rate)

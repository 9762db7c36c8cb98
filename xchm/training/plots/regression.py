"""Train the regression head, and the trunk under it, keeping what does best on validation plots."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xchm.networks.devices import choose_device
from xchm.networks.plots.deep import Regressor
from xchm.networks.plots.predictor import estimate
from xchm.training.plots.folds import Split
from xchm.training.plots.learner import Fitted, Settings
from xchm.training.plots.study import Study

BATCH = 32
_HEAD_STEPS, _CHECKS = 200, 10
_MARGIN = 0.25  # The sigmoid's reach beyond the labels, as a share of their range.
_OPTIMISERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}
_RATES = ("adam", 1e-2), ("adam", 1e-3), ("sgd", 0.1), ("sgd", 0.01)
_GRID = [
    {"optimizer": o, "rate": r, "loss": loss} for (o, r), loss in product(_RATES, ("l1", "l2"))
]
_seeding = Lock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For building layers, which draw from PyTorch's global generator. It is left as it was."""
    with _seeding, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def new_regressor(
    method: str, study: Study, settings: Settings, trunk: nn.Module | None
) -> Regressor:
    with seeded(settings.seed):
        network = Regressor(method, len(study.bands), len(study.units), trunk)
    moments = [moment(study.tiles, (0, 2, 3)) for moment in (np.nanmean, np.nanstd)]
    network.scaling[:, :, 0, 0] = torch.tensor(np.array(moments)).clamp(min=1e-4)
    return network.to(choose_device(settings.device))


def set_limits(network: Regressor, study: Study, split: Split) -> None:
    """The paper's 100 × sigmoid can't hold biomass, so each target gets its own range."""
    low, high = (edge(study.labels[split.training], 0) for edge in (np.nanmin, np.nanmax))
    margin = _MARGIN * (high - low) + 1e-6
    network.limits[:] = torch.tensor(np.array([low - margin, high + margin]))


@dataclass(frozen=True, eq=False)
class Examples:
    """``inputs`` gives those of the numbered examples, which are drawn by their ``chances``."""

    inputs: Callable[[np.ndarray], Tensor]
    labels: np.ndarray
    chances: np.ndarray | None = None


def train(
    layers: nn.Module,
    limits: Tensor,
    examples: Examples,
    validation: Examples,
    choice: dict[str, Any],
    steps: int,
    seed: int,
) -> float:
    """Leave the layers at their best, their start included, and give that validation MAE."""
    shares, wanted = (
        (torch.tensor(part.labels).to(limits) - limits[0]) / (limits[1] - limits[0])
        for part in (examples, validation)
    )
    optimiser = _OPTIMISERS[choice["optimizer"]](layers.parameters(), choice["rate"])
    generator, power = np.random.default_rng(seed), {"l1": 1, "l2": 2}[choice["loss"]]
    best, kept, held = np.inf, layers.state_dict(), validation.inputs(np.arange(len(wanted)))
    for step in range(steps + 1):
        if step % -(-steps // _CHECKS) == 0 or step == steps:
            with torch.no_grad():
                outputs = torch.cat([layers(part) for part in held.split(BATCH)])
            if (error := float(_error(outputs, wanted, 1))) < best:
                best, kept = error, copy.deepcopy(layers.state_dict())
        if step < steps:
            drawn = generator.choice(len(shares), BATCH, p=examples.chances)
            optimiser.param_groups[0]["lr"] = choice["rate"] * (1 - step / steps)
            optimiser.zero_grad()
            with torch.enable_grad():
                _error(layers(examples.inputs(drawn)), shares[drawn], power).backward()
            optimiser.step()
    layers.load_state_dict(kept)
    return best


def _error(outputs: Tensor, labels: Tensor, power: int) -> Tensor:
    known = labels.isfinite()
    return ((outputs - labels.nan_to_num()).abs().pow(power) * known).sum() / known.sum().clamp(
        min=1
    )


def tune_head(
    network: Regressor, examples: Examples, validation: Examples, settings: Settings
) -> dict[str, Any]:
    """Try each optimiser, rate and loss on the trunk's feature maps, and keep the best head."""
    steps, heads = min(settings.max_steps or _HEAD_STEPS, _HEAD_STEPS), []
    for choice in _GRID:
        head = copy.deepcopy(network.head)
        error = train(head, network.limits, examples, validation, choice, steps, settings.seed)
        heads.append((error, choice, head))
    _, choice, network.head = min(heads, key=lambda tried: tried[0])
    return choice


def on_maps(network: Regressor, tiles: np.ndarray, labels: np.ndarray) -> Examples:
    """The trunk's feature maps, worked out once."""
    maps = network.through(network.trunk, tiles)
    return Examples(lambda drawn: maps[drawn], labels)


def finished(network: Regressor, study: Study, chosen: dict[str, Any]) -> Fitted:
    return Fitted(network.weights(), estimate(network, study.tiles), chosen)

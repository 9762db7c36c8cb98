"""The paper's two networks: an encoder or EfficientNet-b0, under one small regression head."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import product
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from xchm.drone.methods import Fitted, PlotSettings, estimate
from xchm.drone.plot_dataset import PlotDataset, PlotSplit, Unlabelled
from xchm.engines.devices import choose_device, exclusive
from xchm.errors import ModelError

EMBEDDER, BACKBONE = "resnet18.a1_in1k", "efficientnet_b0.ra_in1k"
# Tiles are brought within these sides. The largest are the paper's.
_SIDES = {"autoencoder": (64, 333), "pseudolabel": (64, 256)}
_LATENT, _BACKBONE_CHANNELS = 32, 1280
_BATCH = 16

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

_TILES, _STEPS, _RATE = 2000, 300, 3e-3  # Of the autoencoder.


class Regressor(nn.Module):
    """``scaling`` has the bands' means and deviations, and ``limits`` the targets' ranges."""

    scaling: Tensor
    limits: Tensor

    def __init__(
        self, method: str, bands: int, targets: int, trunk: nn.Module | None = None
    ) -> None:
        super().__init__()
        small, self.sides = method == "autoencoder", _SIDES[method]
        self.trunk = trunk or (encoder(bands) if small else image_network(BACKBONE, bands))
        self.head = head(_LATENT if small else _BACKBONE_CHANNELS, targets)
        self.register_buffer("scaling", torch.ones(2, bands, 1, 1))
        self.register_buffer("limits", torch.ones(2, targets))
        self.eval()  # Batches are too small to renew the trunk's statistics.

    def prepare(self, tiles: np.ndarray) -> Tensor:
        images = torch.from_numpy(tiles).to(self.scaling.device)
        images = ((images - self.scaling[0]) / self.scaling[1]).nan_to_num()
        side = int(np.clip(images.shape[-1], *self.sides))
        images = F.interpolate(images, side, mode="bilinear", antialias=True)
        return images.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def through(self, layers: nn.Module, tiles: np.ndarray) -> Tensor:
        batches = (tiles[start : start + _BATCH] for start in range(0, len(tiles), _BATCH))
        return torch.cat([layers(self.prepare(batch)) for batch in batches])

    def digest(self, quarters: np.ndarray) -> np.ndarray:
        return quarters

    def __call__(self, digests: Sequence[np.ndarray]) -> np.ndarray:
        with exclusive(self.limits.device):
            tiles = np.block([list(digests[:2]), list(digests[2:])])
            shares = self.through(nn.Sequential(self.trunk, self.head), tiles)
            return self.limits[0].lerp(self.limits[1], shares).cpu().numpy()

    def weights(self) -> dict[str, np.ndarray]:
        return {name: np.array(v.cpu().numpy(), order="C") for name, v in self.state_dict().items()}

    @classmethod
    def from_weights(
        cls, method: str, bands: int, targets: int, weights: Mapping[str, np.ndarray]
    ) -> Regressor:
        with torch.device("meta"):
            network = cls(method, bands, targets)
        network.load_state_dict({k: torch.tensor(v) for k, v in weights.items()}, assign=True)
        return network


def encoder(bands: int) -> nn.Module:
    """
    >>> encoder(4)(torch.zeros(1, 4, 333, 333)).shape[1:]
    torch.Size([32, 42, 42])
    """
    sizes = (bands, 16), (16, _LATENT), (_LATENT, _LATENT)
    return nn.Sequential(*(m for s in sizes for m in (nn.Conv2d(*s, 3, 2, 1), nn.ReLU())))


def decoder(bands: int) -> nn.Module:
    sizes = (_LATENT, _LATENT), (_LATENT, 16), (16, bands)
    layers = [m for s in sizes for m in (nn.ConvTranspose2d(*s, 4, 2, 1), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def head(channels: int, targets: int) -> nn.Module:
    """It gives a share of each target's range.

    >>> sum(p.numel() for p in head(32, 1).parameters())
    6337
    """
    sizes = (channels, 16, 1), (16, 16, 3), (16, 16, 3), (16, 8, 3)
    layers = (m for s in sizes for m in (nn.Conv2d(*s, padding="same"), nn.LeakyReLU(0.1)))
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *pooling, nn.Linear(8, targets), nn.Sigmoid())


def image_network(name: str, bands: int, **options: Any) -> nn.Module:
    """One of timm's, up to its last feature maps."""
    return require("timm").create_model(
        name, in_chans=bands, num_classes=0, global_pool="", **options
    )


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ModelError(
            f"method='pseudolabel' needs {module}, of the extra xchm[uav]. Run pip install "
            "'.[uav]' in xchm's folder, or pip install timm."
        ) from None


class AutoencoderLearner:
    def __init__(self, dataset: PlotDataset, settings: PlotSettings) -> None:
        self.dataset, self.settings = dataset, settings
        self.start = new_regressor("autoencoder", dataset, settings, None)
        generator = np.random.default_rng(settings.seed)
        self.unlabelled = Unlabelled(dataset, settings.unlabelled or _TILES, generator)
        self._pretrained: dict[bytes, Regressor] = {}

    def __call__(self, split: PlotSplit) -> Fitted:
        dataset, numbers = self.dataset, self.unlabelled.allowed(split)
        with exclusive(self.start.limits.device):
            if numbers.tobytes() not in self._pretrained:
                self._pretrained[numbers.tobytes()] = self._pretrain(numbers)
            network = copy.deepcopy(self._pretrained[numbers.tobytes()])
            set_limits(network, dataset, split)
            parts = (on_maps(network, dataset.tiles[p], dataset.labels[p]) for p in split[:2])
            chosen = tune_head(network, next(parts), next(parts), self.settings)
        return finished(network, dataset, chosen | {"unlabelled": len(numbers)})

    @torch.enable_grad()
    def _pretrain(self, numbers: np.ndarray) -> Regressor:
        network, settings = copy.deepcopy(self.start), self.settings
        with seeded(settings.seed):
            both = nn.Sequential(network.trunk, decoder(len(self.dataset.bands))).to(
                network.limits.device
            )
        optimiser, steps = torch.optim.Adam(both.parameters(), _RATE), settings.max_steps or _STEPS
        generator = np.random.default_rng(settings.seed)
        for step in range(steps):
            images = network.prepare(self.unlabelled.read(generator.choice(numbers, _BATCH)))
            rebuilt = both(images)[..., : images.shape[2], : images.shape[3]]
            optimiser.param_groups[0]["lr"] = _RATE * (1 - step / steps)
            optimiser.zero_grad()
            (rebuilt - images).square().mean().backward()
            optimiser.step()
        return network


def new_regressor(
    method: str, dataset: PlotDataset, settings: PlotSettings, trunk: nn.Module | None
) -> Regressor:
    with seeded(settings.seed):
        network = Regressor(method, len(dataset.bands), len(dataset.units), trunk)
    moments = [moment(dataset.tiles, (0, 2, 3)) for moment in (np.nanmean, np.nanstd)]
    network.scaling[:, :, 0, 0] = torch.tensor(np.array(moments)).clamp(min=1e-4)
    return network.to(choose_device(settings.device))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For building layers, which draw from PyTorch's global generator. It is left as it was."""
    with _seeding, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def set_limits(network: Regressor, dataset: PlotDataset, split: PlotSplit) -> None:
    """The paper's 100 × sigmoid can't hold biomass, so each target gets its own range."""
    low, high = (edge(dataset.labels[split.training], 0) for edge in (np.nanmin, np.nanmax))
    margin = _MARGIN * (high - low) + 1e-6
    network.limits[:] = torch.tensor(np.array([low - margin, high + margin]))


@dataclass(frozen=True, eq=False)
class Examples:
    """``inputs`` gives those of the numbered examples, which are drawn by their ``chances``."""

    inputs: Callable[[np.ndarray], Tensor]
    labels: np.ndarray
    chances: np.ndarray | None = None


def on_maps(network: Regressor, tiles: np.ndarray, labels: np.ndarray) -> Examples:
    """The trunk's feature maps, worked out once."""
    maps = network.through(network.trunk, tiles)
    return Examples(lambda drawn: maps[drawn], labels)


def tune_head(
    network: Regressor, examples: Examples, validation: Examples, settings: PlotSettings
) -> dict[str, Any]:
    """Try each optimiser, rate and loss on the trunk's feature maps, and keep the best head."""
    steps, heads = min(settings.max_steps or _HEAD_STEPS, _HEAD_STEPS), []
    for choice in _GRID:
        head = copy.deepcopy(network.head)
        error = train(head, network.limits, examples, validation, choice, steps, settings.seed)
        heads.append((error, choice, head))
    _, choice, network.head = min(heads, key=lambda tried: tried[0])
    return choice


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


def finished(network: Regressor, dataset: PlotDataset, chosen: dict[str, Any]) -> Fitted:
    return Fitted(network.weights(), estimate(network, dataset.tiles), chosen)

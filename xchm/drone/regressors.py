"""The two networks of Kröber et al. (2023), how they are trained, and model B, the autoencoder.

Each network is a trunk under one small regression head. The trunk is the autoencoder's encoder in
model B, and EfficientNet-b0 in model C.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import product
from threading import Condition
from typing import Any

import numpy as np
import torch
from cachetools import cachedmethod
from torch import Tensor, nn
from torch.nn import functional as F

from xchm.drone.methods import Fitted, PlotSettings, estimate
from xchm.drone.plot_dataset import PlotDataset, PlotSplit, UnlabelledTiles
from xchm.engines.devices import choose_device, exclusive
from xchm.errors import ModelError
from xchm.networks.base import seeded, weights_of

BACKBONE = "efficientnet_b0.ra_in1k"
# Tiles are resized to lie within these sides. The largest are the paper's.
_SIDES = {"autoencoder": (64, 333), "pseudolabel": (64, 256)}
_LATENT, _BACKBONE_CHANNELS = 32, 1280
_MARGIN = 0.25  # How far the sigmoid reaches beyond the labels, as a share of their range.

_IMAGE_BATCH = 16  # For inference, and for pretraining the autoencoder.
_PRETRAINING_TILES, _PRETRAINING_STEPS, _PRETRAINING_RATE = 2000, 300, 3e-3

BATCH = 32  # For training on labels.
_HEAD_STEPS, _VALIDATIONS = 200, 10
_OPTIMISERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}
_RATES = ("adam", 1e-2), ("adam", 1e-3), ("sgd", 0.1), ("sgd", 0.01)
_GRID = [
    {"optimizer": o, "rate": r, "loss": loss} for (o, r), loss in product(_RATES, ("l1", "l2"))
]


class Regressor(nn.Module):
    """A trunk and a head, which predict the targets of a tile.

    ``scaling`` holds the bands' means and standard deviations, and ``limits`` the targets' ranges.
    """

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
        self.eval()  # Batches are too small to update the trunk's batch normalisation.

    def prepare(self, tiles: np.ndarray) -> Tensor:
        """Standardise and resize tiles for the trunk."""
        images = torch.from_numpy(tiles).to(self.scaling.device)
        images = ((images - self.scaling[0]) / self.scaling[1]).nan_to_num()
        side = int(np.clip(images.shape[-1], *self.sides))
        images = F.interpolate(images, side, mode="bilinear", antialias=True)
        return images.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def run_layers(self, layers: nn.Module, tiles: np.ndarray) -> Tensor:
        """Prepare tiles and run them through the layers, in batches and without gradients."""
        batches = (tiles[i : i + _IMAGE_BATCH] for i in range(0, len(tiles), _IMAGE_BATCH))
        return torch.cat([layers(self.prepare(batch)) for batch in batches])

    def encode_quarters(self, quarters: np.ndarray) -> np.ndarray:
        return quarters

    def __call__(self, encoded: Sequence[np.ndarray]) -> np.ndarray:
        with exclusive(self.limits.device):
            tiles = np.block([list(encoded[:2]), list(encoded[2:])])
            shares = self.run_layers(nn.Sequential(self.trunk, self.head), tiles)
            return self.limits[0].lerp(self.limits[1], shares).cpu().numpy()

    @classmethod
    def from_weights(
        cls, method: str, bands: int, targets: int, weights: Mapping[str, np.ndarray]
    ) -> Regressor:
        with torch.device("meta"):
            network = cls(method, bands, targets)
        network.load_state_dict({k: torch.tensor(v) for k, v in weights.items()}, assign=True)
        return network


def encoder(bands: int) -> nn.Module:
    """Build the autoencoder's first half, which shrinks a tile eightfold.

    >>> encoder(4)(torch.zeros(1, 4, 333, 333)).shape[1:]
    torch.Size([32, 42, 42])
    """
    sizes = (bands, 16), (16, _LATENT), (_LATENT, _LATENT)
    return nn.Sequential(*(m for s in sizes for m in (nn.Conv2d(*s, 3, 2, 1), nn.ReLU())))


def decoder(bands: int) -> nn.Module:
    """Build the autoencoder's second half."""
    sizes = (_LATENT, _LATENT), (_LATENT, 16), (16, bands)
    layers = [m for s in sizes for m in (nn.ConvTranspose2d(*s, 4, 2, 1), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def head(channels: int, targets: int) -> nn.Module:
    """Build the regression head. It predicts a share of each target's range.

    >>> sum(p.numel() for p in head(32, 1).parameters())
    6337
    """
    sizes = (channels, 16, 1), (16, 16, 3), (16, 16, 3), (16, 8, 3)
    layers = (m for s in sizes for m in (nn.Conv2d(*s, padding="same"), nn.LeakyReLU(0.1)))
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *pooling, nn.Linear(8, targets), nn.Sigmoid())


def image_network(name: str, bands: int, **options: Any) -> nn.Module:
    """Build one of timm's networks, up to its last feature maps."""
    timm = require("timm")
    return timm.create_model(name, in_chans=bands, num_classes=0, global_pool="", **options)


def require(module: str) -> Any:
    """Import an optional package, or say how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise ModelError(
            f"method='pseudolabel' needs {module}, of the extra xchm[uav]. Run pip install "
            "'.[uav]' in xchm's folder, or pip install timm."
        ) from None


class AutoencoderLearner:
    """Model B. It pretrains an encoder on unlabelled tiles, and fits the head on the plots."""

    def __init__(self, dataset: PlotDataset, settings: PlotSettings) -> None:
        self.dataset, self.settings = dataset, settings
        self.start = new_regressor("autoencoder", dataset, settings, None)
        most = settings.unlabelled or _PRETRAINING_TILES
        self.unlabelled = UnlabelledTiles(dataset, most, settings.seed)
        self._pretrained: dict[object, Regressor] = {}
        self._lock = Condition()

    def __call__(self, split: PlotSplit) -> Fitted:
        dataset, numbers = self.dataset, self.unlabelled.allowed(split)
        with exclusive(self.start.limits.device):
            network = copy.deepcopy(self._pretrain(tuple(numbers.tolist())))
            set_limits(network, dataset, split)
            training, validation = (
                feature_examples(network, dataset.tiles[plots], dataset.labels[plots])
                for plots in (split.training, split.validation)
            )
            chosen = tune_head(network, training, validation, self.settings)
        return fitted_from(network, dataset, chosen | {"unlabelled": len(numbers)})

    @cachedmethod(lambda self: self._pretrained, condition=lambda self: self._lock)
    @torch.enable_grad()
    def _pretrain(self, numbers: tuple[int, ...]) -> Regressor:
        """Train the encoder to rebuild these tiles. Splits with the same tiles wait for one run."""
        network, settings = copy.deepcopy(self.start), self.settings
        with seeded(settings.seed):
            autoencoder = nn.Sequential(network.trunk, decoder(len(self.dataset.bands)))
        autoencoder.to(network.limits.device)
        optimiser = torch.optim.Adam(autoencoder.parameters(), _PRETRAINING_RATE)
        generator, tiles = np.random.default_rng(settings.seed), np.array(numbers)
        steps = settings.max_steps or _PRETRAINING_STEPS
        for step in range(steps):
            images = network.prepare(self.unlabelled.read(generator.choice(tiles, _IMAGE_BATCH)))
            rebuilt = autoencoder(images)[..., : images.shape[2], : images.shape[3]]
            optimiser.param_groups[0]["lr"] = _PRETRAINING_RATE * (1 - step / steps)
            optimiser.zero_grad()
            (rebuilt - images).square().mean().backward()
            optimiser.step()
        return network


def new_regressor(
    method: str, dataset: PlotDataset, settings: PlotSettings, trunk: nn.Module | None
) -> Regressor:
    """Build a network on the chosen device, with the band statistics of the dataset."""
    with seeded(settings.seed):
        network = Regressor(method, len(dataset.bands), len(dataset.units), trunk)
    moments = [moment(dataset.tiles, (0, 2, 3)) for moment in (np.nanmean, np.nanstd)]
    network.scaling[:, :, 0, 0] = torch.tensor(np.array(moments)).clamp(min=1e-4)
    return network.to(choose_device(settings.device))


def set_limits(network: Regressor, dataset: PlotDataset, split: PlotSplit) -> None:
    """Give each target its own range, as the paper's 100 × sigmoid cannot hold biomass."""
    low, high = (edge(dataset.labels[split.training], 0) for edge in (np.nanmin, np.nanmax))
    margin = _MARGIN * (high - low) + 1e-6
    network.limits[:] = torch.tensor(np.array([low - margin, high + margin]))


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled examples, which ``inputs`` loads by number. They are drawn by ``probabilities``."""

    inputs: Callable[[np.ndarray], Tensor]
    labels: np.ndarray
    probabilities: np.ndarray | None = None


def feature_examples(network: Regressor, tiles: np.ndarray, labels: np.ndarray) -> Examples:
    """Compute the trunk's feature maps once, as examples to train the head on."""
    maps = network.run_layers(network.trunk, tiles)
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
    """Train the layers, keep the weights with the lowest validation MAE, and return that MAE.

    The starting weights are kept if training never improves on them.
    """
    shares, wanted = (
        (torch.tensor(part.labels).to(limits) - limits[0]) / (limits[1] - limits[0])
        for part in (examples, validation)
    )
    optimiser = _OPTIMISERS[choice["optimizer"]](layers.parameters(), choice["rate"])
    generator, power = np.random.default_rng(seed), {"l1": 1, "l2": 2}[choice["loss"]]
    best, best_weights = np.inf, layers.state_dict()
    held_out = validation.inputs(np.arange(len(wanted)))
    for step in range(steps + 1):
        if step % math.ceil(steps / _VALIDATIONS) == 0 or step == steps:
            with torch.no_grad():
                outputs = torch.cat([layers(part) for part in held_out.split(BATCH)])
            if (error := float(_error(outputs, wanted, 1))) < best:
                best, best_weights = error, copy.deepcopy(layers.state_dict())
        if step < steps:
            drawn = generator.choice(len(shares), BATCH, p=examples.probabilities)
            optimiser.param_groups[0]["lr"] = choice["rate"] * (1 - step / steps)
            optimiser.zero_grad()
            with torch.enable_grad():
                _error(layers(examples.inputs(drawn)), shares[drawn], power).backward()
            optimiser.step()
    layers.load_state_dict(best_weights)
    return best


def _error(outputs: Tensor, labels: Tensor, power: int) -> Tensor:
    """Average a power of the absolute errors, leaving out missing labels."""
    known = labels.isfinite()
    errors = (outputs - labels.nan_to_num()).abs().pow(power) * known
    return errors.sum() / known.sum().clamp(min=1)


def fitted_from(network: Regressor, dataset: PlotDataset, chosen: dict[str, Any]) -> Fitted:
    return Fitted(weights_of(network), estimate(network, dataset.tiles), chosen)

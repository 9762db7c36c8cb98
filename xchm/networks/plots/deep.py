"""The paper's two networks: an encoder or EfficientNet-b0, under one small regression head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from xchm.errors import ModelError
from xchm.networks.devices import exclusive

EMBEDDER, BACKBONE = "resnet18.a1_in1k", "efficientnet_b0.ra_in1k"
# Tiles are brought within these sides. The largest are the paper's.
_SIDES = {"autoencoder": (64, 333), "pseudolabel": (64, 256)}
_LATENT, _BACKBONE_CHANNELS = 32, 1280
_BATCH = 16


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


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ModelError(
            f"method='pseudolabel' needs {module}, of the extra xchm[uav]. Run pip install "
            "'.[uav]' in xchm's folder, or pip install timm."
        ) from None


def image_network(name: str, bands: int, **options: Any) -> nn.Module:
    """One of timm's, up to its last feature maps."""
    return require("timm").create_model(
        name, in_chans=bands, num_classes=0, global_pool="", **options
    )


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

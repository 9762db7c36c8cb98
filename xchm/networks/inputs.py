"""From stored pixels to what the networks read."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# Added before the logarithm, so that noise over water and shadow is not blown up.
DARK_LEVEL = 100.0

Scaling = tuple[Sequence[float], Sequence[float]]  # Mean and deviation of `log_pixels` a band.


def log_pixels(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, copy=True).add_(DARK_LEVEL).log_()


def standardise(pixels: Tensor, scaling: Scaling | Tensor) -> tuple[Tensor, Tensor]:
    """Standardised log reflectance, and where it is valid.

    ``pixels`` is (..., band, y, x): reflectance times 10,000, and 0 in every band of a
    missing observation, which its neighbours then see as the training mean.
    """
    valid = pixels[..., 0, :, :] > 0
    centre, spread = torch.as_tensor(scaling, device=pixels.device)[..., None, None]
    return log_pixels(pixels).sub_(centre).div_(spread).mul_(valid.unsqueeze(-3)), valid

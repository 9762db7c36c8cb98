"""What a network reads: groups of channels on one axis of dates, each with a validity mask.

A group is everything from one sensor, such as the Sentinel-2 bands or a terrain model. Building
a map's graph needs this module, so it imports PyTorch only where it computes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from xchm.core.windows import Window

if TYPE_CHECKING:
    from torch import Tensor

# It is added before the logarithm, so that noise over water and shadow is not blown up.
DARK_LEVEL = 100.0

Transform = Literal["reflectance", "linear", "log"]

# Each changes a float32 tensor in place.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "reflectance": lambda values: values.add_(DARK_LEVEL).log_(),
    "linear": lambda values: values,
    "log": lambda values: values.clamp_(min=1e-10).log_(),
}


class Scaling(NamedTuple):
    """How one group is standardised: each channel's mean and deviation after the transform.

    A ``static`` group has no dates, and holds on all dates of the other groups.
    """

    mean: Sequence[float] | Tensor
    std: Sequence[float] | Tensor
    transform: Transform = "reflectance"
    static: bool = False


Scalings = Sequence[Scaling]  # One for each group.


class Observations(NamedTuple):
    """One group's ``values`` (..., date, channel, y, x), and where they are ``valid``.

    The mask has no channel axis. An axis of one date holds for all dates.
    """

    values: Any
    valid: Any

    @classmethod
    def from_stored(cls, values: np.ndarray) -> Observations:
        """Find the mask of values as readers and caches hold them, with `missing_value`."""
        if values.dtype.kind == "f":
            return cls(values, np.isfinite(values).all(-3))
        return cls(values, values[..., 0, :, :] > 0)

    def on_dates(self, dates: Any) -> Observations:
        """Select dates by a slice or a list of their numbers."""
        if len(self.values) == 1:
            return self
        return Observations(self.values[dates], self.valid[dates])


@dataclass(frozen=True, eq=False)
class InputTile:
    """All groups of a model's input, with Sentinel-2 first, and the day of the year of each date.

    It holds NumPy arrays on the host, and tensors on a device.
    """

    groups: tuple[Observations, ...]
    days: Any

    @classmethod
    def from_stored(cls, arrays: Sequence[np.ndarray], days: np.ndarray) -> InputTile:
        return cls(tuple(map(Observations.from_stored, arrays)), days)

    @property
    def optical(self) -> Observations:
        """Reflectance times 10,000, as int16."""
        return self.groups[0]

    @property
    def shape(self) -> tuple[int, int]:
        height, width = self.optical.valid.shape[-2:]
        return height, width

    def __getitem__(self, window: Window) -> InputTile:
        return self.apply(lambda array: array[..., window[0], window[1]])

    def apply(self, change: Callable[[Any], Any]) -> InputTile:
        """Change all values and all masks in the same way."""
        groups = (Observations(change(values), change(valid)) for values, valid in self.groups)
        return InputTile(tuple(groups), self.days)

    def on_dates(self, dates: Any) -> InputTile:
        """Select dates by a slice or a list of their numbers."""
        return InputTile(tuple(group.on_dates(dates) for group in self.groups), self.days[dates])

    def observed_dates(self, scalings: Scalings) -> list[int]:
        """List the dates on which any pixel is valid."""
        pairs = zip(self.groups, scalings, strict=True)
        observed = [group.valid.any((1, 2)) for group, scaling in pairs if not scaling.static]
        return np.flatnonzero(np.any(observed, 0)).tolist()


def missing_value(dtype: np.dtype) -> float:
    """Give what readers and caches store in every channel of a missing observation."""
    return np.nan if dtype.kind == "f" else 0


def is_reflectance(scalings: Scalings) -> bool:
    """Say whether the input is one group of reflectance, which the fastest kernels read."""
    return [scaling.transform for scaling in scalings] == ["reflectance"]


def count_channels(scalings: Scalings) -> int:
    """Count the channels that `standardise` gives."""
    return sum(len(scaling.mean) for scaling in scalings) + len(scalings) - 1


def transformed(values: Tensor, transform: Transform) -> Tensor:
    import torch

    return TRANSFORMS[transform](values.to(torch.float32, copy=True))


def standardise(tile: InputTile, scalings: Scalings) -> tuple[Tensor, Tensor]:
    """Join the groups into images (..., date, channel, y, x), and say where those are valid.

    A missing value becomes zero, which is the training mean. Each group after the first is
    followed by a channel that says where it is valid. A pixel is valid on a date if any group
    that has dates observed it.
    """
    import torch

    channels, valid = [], torch.as_tensor(tile.optical.valid)
    for group, scaling in zip(tile.groups, scalings, strict=True):
        values, mask = map(torch.as_tensor, group)
        images = transformed(values, scaling.transform)
        mean, std = (torch.as_tensor(part).to(images)[:, None, None] for part in scaling[:2])
        if values.is_floating_point():
            images.nan_to_num_(0, 0, 0)
        channels.append(images.sub_(mean).div_(std).mul_(mask.unsqueeze(-3)))
        if len(channels) > 1:
            channels.append(mask.unsqueeze(-3).to(images))
            valid = valid if scaling.static else valid | mask
    if len(channels) == 1:
        return channels[0], valid
    dates = valid.shape[:-2]
    return torch.cat([part.expand(*dates, -1, -1, -1) for part in channels], -3), valid


def scalings_on(device: Any, scalings: Scalings) -> list[Scaling]:
    """Upload the scalings once, so that `standardise` never makes a GPU wait for them."""
    import torch

    moments = (torch.tensor(s[:2], dtype=torch.float32, device=device) for s in scalings)
    return [s._replace(mean=m[0], std=m[1]) for s, m in zip(scalings, moments, strict=True)]

"""Any ensemble through PyTorch alone, a date at a time, on any device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from xchm.networks.network import Date, Network
from xchm.networks.scaling import Scaling, standardise
from xchm.windows import Window

_BYTES_A_PIXEL = 6000  # One member's state and one date's temporaries, in the widest network.


class Plain:
    """Convolutions in float16 with a float32 state and head, or all in true float32."""

    def __init__(
        self, networks: Sequence[Network], scaling: Scaling, device: torch.device, half: bool
    ) -> None:
        self.networks = [network.requires_grad_(False).to(device) for network in networks]
        self.scaling, self.half = torch.tensor(scaling, device=device), half

    def bytes_needed(self, dates: int, height: int, width: int) -> int:
        return _BYTES_A_PIXEL * height * width

    def __call__(self, pixels: Tensor, days: Tensor, keep: Window) -> Tensor:
        return torch.cat([self._run(n, pixels, days)[:, :, *keep] for n in self.networks])

    def _run(self, network: Network, pixels: Tensor, days: Tensor) -> Tensor:
        def series() -> Iterator[Date]:
            for date, day in zip(pixels, days, strict=True):
                image, valid = standardise(date[None], self.scaling)
                yield image.contiguous(memory_format=torch.channels_last), valid, day[None]

        with torch.autocast(pixels.device.type, torch.float16, enabled=self.half):
            summary = network.summarise(series())
        return network.read_out(summary)


def summed_forward(network: Network, images: Tensor, valid: Tensor, days: Tensor) -> Tensor:
    """What calling the network gives, if its state is a sum over dates: all of them at once."""
    stacked = images.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    (terms,) = network.step(stacked, days.flatten(), (images.new_zeros(()),))
    return network.read_out((terms.unflatten(0, valid.shape[:2]) * valid[:, :, None]).sum(1))

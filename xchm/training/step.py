"""One step of training. On a GPU nothing in it waits, so the next batch is drawn meanwhile."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from xchm.networks.architectures import trainable
from xchm.networks.devices import exclusive
from xchm.networks.feeding import upload
from xchm.networks.network import Network
from xchm.networks.scaling import Scaling, standardise
from xchm.training.losses import loss
from xchm.training.optimisers import Optimisers
from xchm.training.recipe import Recipe


class Stepper:
    def __init__(
        self, network: Network, recipe: Recipe, scaling: Scaling, state: Mapping[str, np.ndarray]
    ) -> None:
        self.device, self.loss = network.output.weight.device, recipe.loss
        self.forward, self.optimisers = trainable(network), Optimisers(network, recipe, state)
        self.scaling = torch.tensor(scaling, device=self.device)

    def __call__(self, share: float, *batch: np.ndarray) -> None:
        """At this share of the rate, on pixels, days, standardised labels and their log weights."""
        with exclusive(self.device):
            pixels, days, labels, log_weights = (upload(part, self.device) for part in batch)
            output = self.forward(*standardise(pixels, self.scaling), days)
            loss(self.loss, output, labels, log_weights).backward()
            self.optimisers.step(share)

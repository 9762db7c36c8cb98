"""Model B: an encoder learnt from unlabelled tiles, then a small head learnt from the plots."""

import copy

import numpy as np
import torch
from torch import nn

from xchm.networks.devices import exclusive
from xchm.networks.plots.deep import Regressor, decoder
from xchm.training.plots import regression
from xchm.training.plots.folds import Split
from xchm.training.plots.learner import Fitted, Settings
from xchm.training.plots.study import Study
from xchm.training.plots.unlabelled import Unlabelled

_TILES, _STEPS, _BATCH, _RATE = 2000, 300, 16, 3e-3


class Learner:
    def __init__(self, study: Study, settings: Settings) -> None:
        self.study, self.settings = study, settings
        self.start = regression.new_regressor("autoencoder", study, settings, None)
        generator = np.random.default_rng(settings.seed)
        self.unlabelled = Unlabelled(study, settings.unlabelled or _TILES, generator)
        self._pretrained: dict[bytes, Regressor] = {}

    def __call__(self, split: Split) -> Fitted:
        study, numbers = self.study, self.unlabelled.allowed(split)
        with exclusive(self.start.limits.device):
            if numbers.tobytes() not in self._pretrained:
                self._pretrained[numbers.tobytes()] = self._pretrain(numbers)
            network = copy.deepcopy(self._pretrained[numbers.tobytes()])
            regression.set_limits(network, study, split)
            parts = (
                regression.on_maps(network, study.tiles[p], study.labels[p]) for p in split[:2]
            )
            chosen = regression.tune_head(network, next(parts), next(parts), self.settings)
        return regression.finished(network, study, chosen | {"unlabelled": len(numbers)})

    @torch.enable_grad()
    def _pretrain(self, numbers: np.ndarray) -> Regressor:
        network, settings = copy.deepcopy(self.start), self.settings
        with regression.seeded(settings.seed):
            both = nn.Sequential(network.trunk, decoder(len(self.study.bands))).to(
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

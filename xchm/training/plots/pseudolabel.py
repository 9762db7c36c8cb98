"""Model C: a pretrained EfficientNet-b0, trained on the plots and on tiles that look like them."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from xchm.errors import ModelError
from xchm.logs import redact
from xchm.networks.devices import exclusive
from xchm.networks.plots.deep import BACKBONE, EMBEDDER, image_network, require
from xchm.training.plots import regression
from xchm.training.plots.folds import Split
from xchm.training.plots.learner import Fitted, Settings
from xchm.training.plots.likeness import balance, capped, pseudo_labels
from xchm.training.plots.regression import BATCH, Examples
from xchm.training.plots.study import Study
from xchm.training.plots.unlabelled import Unlabelled

_TILES, _HEAD_EXAMPLES, _EPOCHS = 10_000, 512, 3
_PLOTS_SHARE = 0.5  # Of each batch.
_TRUNK_RATES = {"adam": 5e-5, "sgd": 1e-3}


class Learner:
    def __init__(self, study: Study, settings: Settings) -> None:
        self.study, self.settings = study, settings
        with regression.seeded(settings.seed):
            embedder, trunk = (
                _pretrained(n, len(study.bands), settings.pretrained) for n in (EMBEDDER, BACKBONE)
            )
        self.start = regression.new_regressor("pseudolabel", study, settings, trunk)
        self.unlabelled = Unlabelled(
            study, settings.unlabelled or _TILES, np.random.default_rng(settings.seed)
        )
        embedder = nn.Sequential(embedder, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
        embedder.to(self.start.limits.device)
        with exclusive(self.start.limits.device):
            self.plots = self.start.through(embedder, study.tiles).cpu().numpy()
            self.others: dict[int, np.ndarray] = {}
            for start in range(0, len(numbers := self.unlabelled.numbers), BATCH):
                some = numbers[start : start + BATCH]
                features = self.start.through(embedder, self.unlabelled.read(some)).cpu().numpy()
                self.others |= zip(some.tolist(), features, strict=True)

    def __call__(self, split: Split) -> Fitted:
        study, settings, generator = (
            self.study,
            self.settings,
            np.random.default_rng(self.settings.seed),
        )
        numbers, own = self.unlabelled.allowed(split), np.flatnonzero(split.training)
        others = np.array([self.others[number] for number in numbers])
        lent = pseudo_labels(self.plots[own], study.labels[own], others, settings.trials, generator)
        numbers, lent = numbers[kept := capped(lent, generator)], lent[kept]
        labels = np.concatenate([study.labels[own], lent])
        chances = np.append(
            np.full(len(own), _PLOTS_SHARE / len(own)), (1 - _PLOTS_SHARE) * balance(lent)
        )
        chances /= chances.sum()

        def tiles(drawn: np.ndarray) -> np.ndarray:
            return np.stack(
                [
                    study.tiles[own[i]]
                    if i < len(own)
                    else self.unlabelled.read([numbers[i - len(own)]])[0]
                    for i in drawn
                ]
            )

        network = copy.deepcopy(self.start)
        regression.set_limits(network, study, split)
        held = study.tiles[split.validation], study.labels[split.validation]
        with exclusive(network.limits.device):
            some = generator.choice(len(labels), min(len(labels), _HEAD_EXAMPLES), False, chances)
            maps = torch.cat(
                [
                    network.through(network.trunk, tiles(some[i : i + BATCH]))
                    for i in range(0, len(some), BATCH)
                ]
            )
            examples = Examples(
                lambda drawn: maps[drawn], labels[some], chances[some] / chances[some].sum()
            )
            chosen = regression.tune_head(
                network, examples, regression.on_maps(network, *held), settings
            )
            regression.train(
                nn.Sequential(network.trunk, network.head),
                network.limits,
                Examples(lambda drawn: network.prepare(tiles(drawn)), labels, chances),
                Examples(lambda drawn: network.prepare(held[0][drawn]), held[1]),
                chosen | {"rate": _TRUNK_RATES[chosen["optimizer"]]},
                settings.max_steps or -(-_EPOCHS * len(labels) // BATCH),
                settings.seed,
            )
        return regression.finished(network, study, chosen | {"pseudo_labels": len(lent)})


def _pretrained(name: str, bands: int, folder: Any) -> nn.Module:
    """Only safetensors are read: other checkpoints are pickles."""
    require("timm")
    how = f"Pass pretrained=, a folder with {name}.safetensors or {name}/model.safetensors."
    if folder is None:
        try:
            path = require("huggingface_hub").hf_hub_download(f"timm/{name}", "model.safetensors")
        except OSError as error:
            raise ModelError(f"Can't download timm/{name} ({redact(error)}). {how}") from None
    else:
        places = (
            Path(folder, file).expanduser()
            for file in (f"{name}.safetensors", f"{name}/model.safetensors")
        )
        if not (path := next((str(place) for place in places if place.is_file()), None)):
            raise ModelError(f"{folder} lacks timm's {name}. {how}")
    try:
        return image_network(name, bands, pretrained=True, pretrained_cfg_overlay={"file": path})
    except Exception as error:
        raise ModelError(
            f"{path} does not hold timm's {name} ({str(error)[:200]}). {how}"
        ) from None

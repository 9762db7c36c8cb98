"""How members are trained: the options, the paper's presets and our defaults."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from xchm.core.validation import check_choice, check_range
from xchm.networks.registry import TrainingDefaults

_PAPER = {"sampling": "random", "crop": 48, "batch": 16, "augment": False, "decay": False}
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {**_PAPER, "optimizer": "rmsprop", "loss": "nll"},
    "paper-mse": {**_PAPER, "optimizer": "adam", "loss": "mse"},
}
_CHOICES = {
    "optimizer": ("muon", "adam", "rmsprop"),
    "loss": ("weighted", "nll", "mse"),
    "sampling": ("slots", "random"),
    "augment": (True, False),
    "decay": (True, False),
}
_RANGES = {
    "learning_rate": (1e-9, 1.0),
    "weight_decay": (0.0, 1.0),
    "balance": (0.0, 1.0),
    "crop": (1, 256),
    "batch": (1, 4096),
    "max_steps": (1, 10**9),
}
# Learning rate and weight decay. Adam's and RMSprop's are the paper's.
_OPTIMISERS = {"muon": (1e-2, 0.01), "adam": (1e-3, 0.0), "rmsprop": (1e-4, 1e-4)}
_FINE_TUNING = 0.3
_DENSE, _SPARSE = (20, 6), (8, 32)  # A crop's side, and the crops in a batch.
_SPARSE_BELOW = 0.15
_STEPS = 100, 10_000


@dataclass(frozen=True)
class TrainingConfig:
    """Options of `fit`, which documents them. `completed` fills in those that are 0 or None."""

    optimizer: str = "muon"
    loss: str = "weighted"
    sampling: str = "slots"
    augment: bool = True
    decay: bool = True
    balance: float = 0.0
    learning_rate: float = 0.0
    weight_decay: float | None = None
    crop: int = 0
    batch: int = 0
    max_steps: int = 0

    @classmethod
    def of(cls, preset: str, arguments: dict[str, Any]) -> TrainingConfig:
        """Check the training options among a call's arguments, and add those of the preset."""
        check_choice("recipe", preset, PRESETS)
        names = (option.name for option in fields(cls))
        given = {name: arguments[name] for name in names if arguments.get(name) is not None}
        for name, value in given.items():
            if name in _CHOICES:
                check_choice(name, value, _CHOICES[name])
                given[name] = type(_CHOICES[name][0])(value)
            else:
                given[name] = check_range(name, value, *_RANGES[name])
        return cls(**PRESETS[preset] | given)

    def completed(
        self, defaults: TrainingDefaults, labels: int, density: float, is_fine_tuning: bool
    ) -> TrainingConfig:
        """Choose what the user left open. ``density`` is the labelled share around a label."""
        rate, weight_decay = _OPTIMISERS[self.optimizer]
        if self.optimizer == "muon":
            rate *= defaults.rate * (_FINE_TUNING if is_fine_tuning else 1)
        crop, batch = _SPARSE if density < _SPARSE_BELOW else _DENSE
        crop, batch = self.crop or crop, self.batch or batch
        steps = defaults.epochs * labels / (batch * (1 + density * (crop**2 - 1)))
        return replace(
            self,
            learning_rate=self.learning_rate or rate,
            weight_decay=weight_decay if self.weight_decay is None else self.weight_decay,
            crop=crop,
            batch=batch,
            max_steps=self.max_steps or int(min(max(steps, _STEPS[0]), _STEPS[1])),
        )

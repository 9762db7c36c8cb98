"""How members are trained: the keywords, the paper's presets and our defaults."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from xchm.core.validation import check_choice, check_range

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
_DENSE, _SPARSE = (20, 6), (8, 32)  # A crop's side, and crops a batch.
_SPARSE_BELOW = 0.15
_STEPS = 100, 10_000


@dataclass(frozen=True)
class TrainingDefaults:
    """What suits an architecture. The last three are shares of the batches or crops."""

    rate: float
    epochs: float
    thinned: float
    shifted: float
    pasted: float

    def for_rough_labels(self) -> TrainingDefaults:
        """Labels of doubtful position are soon learnt by heart, and need true surroundings."""
        return replace(self, epochs=self.epochs / 4, pasted=0.0)


HABITS = {
    "convlstm": TrainingDefaults(rate=0.3, epochs=24, thinned=0.75, shifted=0.15, pasted=0.5),
    "attention": TrainingDefaults(rate=1.0, epochs=50, thinned=0.85, shifted=0.15, pasted=0.5),
    "mean": TrainingDefaults(rate=0.5, epochs=15, thinned=0.35, shifted=0.0, pasted=0.5),
}


@dataclass(frozen=True)
class TrainingConfig:
    """Keywords of `fit`, which documents them. Zero or None waits for `settled`."""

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
    def of(cls, preset: str, keywords: dict[str, Any]) -> TrainingConfig:
        check_choice("recipe", preset, PRESETS)
        given = {name: value for name, value in keywords.items() if value is not None}
        for name, value in given.items():
            if name in _CHOICES:
                check_choice(name, value, _CHOICES[name])
                given[name] = type(_CHOICES[name][0])(value)
            else:
                given[name] = check_range(name, value, *_RANGES[name])
        return cls(**PRESETS[preset] | given)

    def settled(
        self, defaults: TrainingDefaults, labels: int, density: float, tuning: bool
    ) -> TrainingConfig:
        """``density`` is the labelled share of the pixels around a typical label."""
        rate, weight_decay = _OPTIMISERS[self.optimizer]
        if self.optimizer == "muon":
            rate *= defaults.rate * (_FINE_TUNING if tuning else 1)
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


KEYWORDS = frozenset(field.name for field in fields(TrainingConfig))

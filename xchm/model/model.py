"""A trained, calibrated ensemble."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from xchm.core.display import render
from xchm.core.files import atomic_write
from xchm.errors import ModelError
from xchm.model import file
from xchm.model.spec import Spec
from xchm.networks.registry import weight_shapes

if TYPE_CHECKING:
    from xchm.networks.base import Network


MISFIT = "The model's weights don't fit its architecture. Pass a file from model.save()."


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What ``fit`` gives and ``predict`` takes.

    ``spec`` holds the bands, product level, date slots, calibration and so on. ``weights`` are
    NumPy arrays named ``<member>.<layer>.<weight or bias>``.

    Examples
    --------
    >>> model.save("forest.safetensors")
    >>> xchm.Model.load("forest.safetensors").spec.level
    'L2A'
    """

    spec: Spec
    weights: file.Weights

    @classmethod
    def from_members(cls, spec: Spec, members: Sequence[file.Weights]) -> Model:
        named = enumerate(members)
        return cls(spec, {f"{i}.{name}": w for i, weights in named for name, w in weights.items()})

    def members(self) -> list[dict[str, np.ndarray]]:
        """Each member's weights."""
        members: list[dict[str, np.ndarray]] = [{} for _ in range(self.spec.members)]
        for key, value in self.weights.items():
            member, name = key.split(".", 1)
            members[int(member)][name] = value
        return members

    def networks(self) -> list[Network]:
        """Fresh copies of the members as plain PyTorch modules."""
        from xchm.engines.select import NETWORKS

        return [NETWORKS[self.spec.architecture].from_weights(w) for w in self.members()]

    @cached_property
    def identity(self) -> str:
        """The SHA-256 of the spec and the weights. Maps record it."""
        return file.checksum(file.to_json(self.spec), self.weights)

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """Scores from ``fit``, by the name of their split."""
        return self.spec.scores

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one safetensors file, whole or not at all."""
        with atomic_write(path, overwrite) as draft:
            draft.write_bytes(file.encode(self.spec, self.weights))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        """Read a model from a path or a URL, and check that it is whole."""
        from xchm.drone.plot_model import PlotModel

        spec, weights = file.read(path)
        model = Model(spec, weights) if isinstance(spec, Spec) else PlotModel(spec, weights)
        model.check()
        return model

    def check(self) -> None:
        """Refuse weights that don't fit the spec."""
        shapes = weight_shapes(self.spec.architecture, len(self.spec.bands))
        expected = {f"{i}.{n}": s for i in range(self.spec.members) for n, s in shapes.items()}
        found = {n: w.shape if w.dtype == np.float32 else None for n, w in self.weights.items()}
        if found != expected:
            raise ModelError(MISFIT)

    def __dask_tokenize__(self) -> str:
        return self.identity

    def _repr_html_(self) -> str:
        return render("model.html", spec=self.spec, identity=self.identity)

    def __repr__(self) -> str:
        spec, units = self.spec, self.spec.target.units or ""
        lines = [
            f"<xchm.Model {self.identity[:12]}> {spec.target.name} {f'[{units}] ' * bool(units)}"
            f"from {spec.members} × {spec.architecture}" + ", on simulated data" * spec.simulated,
            f"  input: {spec.level} at {spec.resolution:g} m; {' '.join(spec.bands)}",
            f"  dates: {len(spec.slots)} slots, of which a pixel needs {spec.min_slots}",
        ]
        for split, s in spec.scores.items():
            lines.append(
                f"  {split}: MAE {s['mae']:.2f}, RMSE {s['rmse']:.2f}, 90% intervals cover "
                f"{s['coverage_90']:.0%} ({s['pixels']:,.0f} px)"
            )
        return "\n".join(lines)

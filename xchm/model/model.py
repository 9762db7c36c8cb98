"""A trained and calibrated ensemble."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import numpy as np

from xchm.core.display import render
from xchm.core.files import atomic_write
from xchm.errors import ModelError
from xchm.model import file
from xchm.model.spec import PlotSpec, Scores, Spec
from xchm.networks.inputs import count_channels
from xchm.networks.registry import ARCHITECTURES, MISFIT, NetworkFactory, find_architecture
from xchm.options import OPTIONS

# The class for each kind of spec. It is imported only when a file of that kind is opened.
_CLASSES = {Spec: "xchm.model.model:Model", PlotSpec: "xchm.drone.plot_model:PlotModel"}


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained ensemble, which ``fit`` gives and ``predict`` takes.

    Attributes
    ----------
    spec : Spec
        Its inputs, its targets and their calibration, and how it was trained.
    weights : dict of str to numpy.ndarray
        The weights of all members, named ``<member>.<layer>.<weight or bias>``.

    Examples
    --------
    >>> model.save("forest.safetensors")
    >>> xchm.Model.load("forest.safetensors").spec.level
    'L2A'
    """

    spec: Spec
    weights: file.Weights

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        """Read a model, and check that it is whole. Files of every earlier xchm open too.

        Parameters
        ----------
        path : str or path
            A file from `save`, on a disk or at a URL.

        Returns
        -------
        Model
            The model, with the identity that it had when it was saved.
        """
        spec, stored, weights = file.read(path)
        model = resolve_name(_CLASSES[type(spec)])(spec, weights)
        vars(model)["stored_spec"] = stored
        model.check()
        return model

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to one safetensors file, whole or not at all.

        Parameters
        ----------
        path : str or path
            The file to write, such as "model.safetensors".
        overwrite : bool, default False
            Whether to replace a file of that name.
        """
        with atomic_write(path, overwrite) as draft:
            draft.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Give the content of the model's file."""
        return file.encode(self.stored_spec, self.weights)

    @cached_property
    def stored_spec(self) -> file.StoredSpec:
        return file.StoredSpec.of(self.spec)

    @cached_property
    def identity(self) -> str:
        """The SHA-256 of the spec and the weights. Maps record it."""
        return file.checksum(self.stored_spec.text, self.weights)

    @property
    def scores(self) -> Scores:
        """The scores from ``fit``, by the name of their split."""
        return self.spec.scores

    def networks(self) -> list[Any]:
        """Build fresh copies of the members, as plain PyTorch modules."""
        return list(map(self.network_factory().from_weights, self.members()))

    def network_factory(self) -> NetworkFactory:
        spec = self.spec
        architecture = find_architecture(spec.architecture, spec.architecture_package)
        sizes = count_channels(spec.scalings), 2 * len(spec.targets)
        return NetworkFactory(architecture, *sizes, spec.architecture_config)

    @classmethod
    def from_members(cls, spec: Spec, members: Sequence[file.Weights]) -> Model:
        named = enumerate(members)
        return cls(spec, {f"{i}.{name}": w for i, weights in named for name, w in weights.items()})

    def members(self) -> list[dict[str, np.ndarray]]:
        """Give the weights of each member."""
        members: dict[str, dict[str, np.ndarray]] = {str(i): {} for i in range(self.spec.members)}
        for key, values in self.weights.items():
            member, _, name = key.partition(".")
            if member not in members:
                raise ModelError(MISFIT)
            members[member][name] = values
        return list(members.values())

    def check(self) -> None:
        """Refuse members that are missing or unlike each other.

        Their shapes are compared with the network's when that is built, which needs PyTorch.
        """
        shapes = [{name: w.shape for name, w in member.items()} for member in self.members()]
        is_ours = self.spec.architecture in ARCHITECTURES  # Others may have an empty buffer.
        is_cut = is_ours and not all(values.size for values in self.weights.values())
        if is_cut or not shapes[0] or any(found != shapes[0] for found in shapes):
            raise ModelError(MISFIT)

    def __dask_tokenize__(self) -> str:
        return self.identity

    def _repr_html_(self) -> str:
        return render("model.html", spec=self.spec, identity=self.identity)

    def __repr__(self) -> str:
        spec = self.spec
        targets = ", ".join(target.label for target in spec.targets)
        lines = [
            self._title(f"{targets} from {spec.members} × {spec.architecture}"),
            f"  input: {spec.level} at {spec.resolution:g} m; {' '.join(spec.bands)}",
            *(f"  input: {group.name}; {' '.join(group.channels)}" for group in spec.inputs[1:]),
            f"  dates: {len(spec.slots)} slots, of which a pixel needs {spec.min_slots}",
        ]
        for split, s in spec.scores.items():
            lines.append(
                f"  {split}: MAE {s['mae']:.2f}, RMSE {s['rmse']:.2f}, 90% intervals cover "
                f"{s['coverage_90']:.0%} ({s['pixels']:,.0f} px)"
            )
        return "\n".join(lines)

    def _title(self, text: str) -> str:
        title = f"<xchm.Model {self.identity[:12]}> {text}"
        return f"{title}, on simulated data" if self.spec.simulated else title


def find_any_model(model: Model | str | os.PathLike[str] | None) -> Model:
    """Load the model that was passed, or else the one that is set."""
    model = model or OPTIONS["model"] or os.environ.get("XCHM_MODEL")
    if isinstance(model, str | os.PathLike):
        return Model.load(model)
    if not isinstance(model, Model):
        raise ModelError(
            f"This needs a Model, or its path or URL; got {type(model).__name__}. Train one "
            "with model = ds.chm.fit('lidar_chm.tif'). Then pass it, or set "
            "xchm.set_options(model=...) or $XCHM_MODEL."
        )
    return model


def find_model(model: Model | str | os.PathLike[str] | None) -> Model:
    """Do the same for a verb that takes only models of time series."""
    found = find_any_model(model)
    if not isinstance(found.spec, Spec):
        raise ModelError(
            "This takes a model of Sentinel-2 series, and got one from fit_plots. Such a model "
            "only predicts; to add plots, fit it anew."
        )
    return found

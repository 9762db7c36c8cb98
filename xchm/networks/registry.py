"""The architectures by name. A model file holds only such a name and its configuration as JSON.

Building a map's graph needs this module, so it imports no network before one is built.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, get_args

from xchm.errors import ModelError, XchmError

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

ENTRY_POINTS = "xchm.architectures"
MISFIT = "The model's weights don't fit its architecture. Pass a file from model.save()."

_BUILT_IN = {
    "convlstm": "xchm.networks.convlstm:ConvLSTM",
    "attention": "xchm.networks.attention:Attention",
    "mean": "xchm.networks.mean:Mean",
}
ARCHITECTURES = tuple(_BUILT_IN)

PlotMethod = Literal["forest", "autoencoder", "pseudolabel"]
PLOT_METHODS = get_args(PlotMethod)

_registered: dict[str, type[nn.Module]] = {}


def register_architecture(name: str, cls: type[nn.Module]) -> None:
    """Make a PyTorch module of your own available as ``fit(..., architecture=name)``.

    Register it again in each program that uses the stored model. A package can instead name the
    class in an entry point of the group ``xchm.architectures``.

    Parameters
    ----------
    name : str
        The name that model files store.
    cls : type
        A subclass of ``torch.nn.Module``. It is built as ``cls(channels, outputs, **config)``
        and called with ``images`` (batch, date, channel, y, x), ``valid`` (batch, date, y, x) and
        ``days`` of the year (batch, date). It returns (batch, outputs, y, x), which are a mean
        and a log variance for each target. Its attribute ``receptive_radius`` says from how many
        pixels away the input can change an output. It may also have ``radius_per_date`` and a
        dict ``training_defaults``.

    Examples
    --------
    >>> import torch
    >>> class Linear(torch.nn.Conv2d):
    ...     receptive_radius = 0
    ...
    ...     def __init__(self, channels, outputs):
    ...         super().__init__(channels, outputs, 1)
    ...
    ...     def forward(self, images, valid, days):
    ...         return super().forward(images.mean(1))
    >>> xchm.register_architecture("linear", Linear)
    >>> cube.chm.fit(height, architecture="linear", members=1, max_steps=2).spec.architecture
    'linear'
    """
    from torch import nn

    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,64}", name) or name in _BUILT_IN:
        raise XchmError(
            f"{name!r:.80} can't name an architecture. Use up to 64 letters, digits, dots and "
            f"hyphens, and none of {list(_BUILT_IN)}."
        )
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise XchmError(f"Register a subclass of torch.nn.Module; got {cls!r:.80}.")
    _registered[name] = cls


def find_architecture(name: str, package: str | None = None) -> type[nn.Module] | str:
    """Give the class, or the path by which it is imported. ``package`` is for the message."""
    from importlib.metadata import entry_points

    if found := _BUILT_IN.get(name) or _registered.get(name):
        return found
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
    if name in installed:
        return installed[name]
    known = ", ".join(map(repr, {**_BUILT_IN, **_registered, **installed}))
    fix = f"Install and import the package {package}, or call" if package else "For your own, call"
    raise ModelError(
        f"architecture= must be one of {known}; got {name!r}. {fix} "
        f"xchm.register_architecture({name!r}, ...) first."
    )


@dataclass(frozen=True)
class TrainingDefaults:
    """How an architecture is best trained. Its class may state any of these.

    ``rate`` multiplies Muon's learning rate. The last three are the shares of batches that lose
    dates, of crops whose dates are shifted, and of crops into which another is pasted.
    """

    rate: float = 0.5
    epochs: float = 25
    thinned: float = 0.75
    shifted: float = 0.15
    pasted: float = 0.5


@dataclass(frozen=True, eq=False)
class NetworkFactory:
    """Builds the members of one ensemble. It takes a registered class along to Dask's workers."""

    architecture: type[nn.Module] | str
    channels: int
    outputs: int = 2
    config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def cls(self) -> type[nn.Module]:
        found = self.architecture
        return resolve_name(found) if isinstance(found, str) else found

    @property
    def package(self) -> str | None:
        """The package that defines the class, if that is not a script or a notebook."""
        package = self.cls.__module__.partition(".")[0]
        return None if package == "__main__" else package

    @property
    def training_defaults(self) -> TrainingDefaults:
        return TrainingDefaults(**getattr(self.cls, "training_defaults", {}))

    def from_seed(self, seed: int) -> Any:
        """Build a network with starting weights, and leave PyTorch's generator as it was."""
        from xchm.networks.base import SequenceNetwork

        network = self._build(seed)
        if isinstance(network, SequenceNetwork):
            network.initialise(seed)
        return network

    def from_weights(self, weights: Mapping[str, np.ndarray]) -> Any:
        from xchm.networks.base import load_weights

        try:
            return load_weights(self._build(0), weights)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ModelError(MISFIT) from error

    def _build(self, seed: int) -> nn.Module:
        from xchm.networks.base import seeded

        with seeded(seed):
            return self.cls(self.channels, self.outputs, **self.config).float().eval()

    def check(self) -> None:
        """Try the network on noise. If it looks further than it says, maps get seams."""
        import torch

        from xchm.networks.base import receptive_radius, seeded

        name = self.cls.__name__
        try:
            network, _ = self.from_seed(0), self.training_defaults
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise XchmError(
                f"Can't build {name}(channels, outputs, **architecture_config): {error}. Correct "
                "architecture_config=, or the class and its training_defaults."
            ) from error
        stated = getattr(network, "receptive_radius", None), getattr(network, "radius_per_date", 0)
        if not all(isinstance(pixels, int) and 0 <= pixels <= 256 for pixels in stated):
            raise XchmError(f"Give {name} a receptive_radius, in whole pixels from 0 to 256.")
        radius = receptive_radius(network, dates=2)
        with seeded(0), torch.enable_grad():
            images = torch.randn(1, 2, self.channels, 8, radius + 8).float().requires_grad_()
            valid, days = torch.ones_like(images[:, :, 0]).bool(), images.new_tensor([[100, 200]])
            output = network(images, valid, days)
            if output.shape != (expected := (1, self.outputs, *images.shape[-2:])):
                raise XchmError(f"{name} gives {tuple(output.shape)}, and must give {expected}.")
            (gradient,) = torch.autograd.grad(output[..., 0].sum(), images)
        if gradient[..., radius + 1 :].any():
            raise XchmError(
                f"{name} looks further than its receptive_radius, so maps would have seams. Raise "
                "that, and use no layer that spans the whole image, such as GroupNorm."
            )

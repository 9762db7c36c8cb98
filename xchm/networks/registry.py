"""The networks' sizes. Checking a model file and planning a map need these, and no PyTorch."""

from typing import Literal, NamedTuple, get_args

Architecture = Literal["convlstm", "attention", "mean"]
ARCHITECTURES = get_args(Architecture)
PlotMethod = Literal["forest", "autoencoder", "pseudolabel"]
PLOT_METHODS = get_args(PlotMethod)

HIDDEN = 64
GATES = 4 * HIDDEN
HEAD = 32

FEATURES = 32  # A date, where dates are pooled.
MIXED = 64
HARMONICS = 2


class Layer(NamedTuple):
    inputs: int
    outputs: int
    width: int
    dilation: int = 1
    bias: bool = True

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        weight = {"weight": (self.outputs, self.inputs, self.width, self.width)}
        return {**weight, "bias": (self.outputs,)} if self.bias else {**weight}


def convolutions(architecture: str, bands: int) -> dict[str, Layer]:
    """Every ``output`` is two per-pixel linear layers, for the mean and the log variance."""
    return {
        "convlstm": {
            "features": Layer(bands, HIDDEN, 3),
            "gates": Layer(2 * HIDDEN, GATES, 3),
            "head": Layer(HIDDEN, HEAD, 3),
            "output": Layer(HEAD, 2, 1),
        },
        "attention": {
            "features": Layer(bands, FEATURES, 3),
            "season": Layer(2 * HARMONICS, FEATURES, 1, bias=False),
            "scores": Layer(FEATURES, FEATURES, 1, bias=False),
            "mix": Layer(2 * FEATURES, MIXED, 1),
            "context": Layer(MIXED, MIXED, 3),
            "output": Layer(MIXED, 2, 1),
        },
        "mean": {
            "features": Layer(bands, FEATURES, 3),
            "down": Layer(FEATURES, FEATURES, 3, 2),
            "bottom": Layer(FEATURES, FEATURES, 3, 4),
            "up": Layer(FEATURES, FEATURES, 3, 2),
            "top": Layer(FEATURES, FEATURES, 3),
            "output": Layer(FEATURES, 2, 1),
        },
    }[architecture]


def weight_shapes(architecture: str, bands: int) -> dict[str, tuple[int, ...]]:
    return {
        f"{name}.{kind}": shape
        for name, layer in convolutions(architecture, bands).items()
        for kind, shape in layer.shapes.items()
    }


def receptive_radius(architecture: str, dates: int) -> int:
    """How far a pixel sees. The ConvLSTM's gates run once a date.

    >>> [receptive_radius(name, 40) for name in ARCHITECTURES]
    [42, 2, 10]
    """
    return sum(
        layer.width // 2 * layer.dilation * (dates if name == "gates" else 1)
        for name, layer in convolutions(architecture, 1).items()
    )

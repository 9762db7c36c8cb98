"""A model of field plots in drone imagery."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from xchm.errors import ModelError
from xchm.model.ensemble import MISFIT, Model
from xchm.model.plot_spec import SPLIT, PlotSpec
from xchm.pages import render

if TYPE_CHECKING:
    from xchm.networks.plots.predictor import PlotPredictor


@dataclass(frozen=True, eq=False, repr=False)
class PlotModel(Model):
    """What ``fit_plots`` gives. Its ``scores`` are by split and target."""

    spec: PlotSpec  # type: ignore[assignment]

    def predictor(self, device: str = "cpu") -> PlotPredictor:
        spec = self.spec
        if spec.method == "forest":
            from xchm.networks.plots.features import Features
            from xchm.networks.plots.forest import Forests

            return Forests(
                Features(spec.bands, spec.side, spec.levels), self.weights, len(spec.targets)
            )
        from xchm.networks.devices import choose_device
        from xchm.networks.plots.deep import Regressor

        sizes = len(spec.bands), len(spec.targets)
        return Regressor.from_weights(spec.method, *sizes, self.weights).to(choose_device(device))

    def check(self) -> None:
        """Try it on a plain tile."""
        from xchm.networks.plots.predictor import estimate

        try:
            estimate(self.predictor(), np.ones((1, len(self.spec.bands), 8, 8), np.float32))
        except ModelError:
            raise
        except LookupError, RuntimeError, TypeError, ValueError:
            raise ModelError(MISFIT) from None

    def _repr_html_(self) -> str:
        return render("plot_model.html", spec=self.spec, identity=self.identity)

    def __repr__(self) -> str:
        spec = self.spec
        lines = [
            f"<xchm.Model {self.identity[:12]}> {spec.method} for plots of {spec.size:g} m"
            + ", on simulated data" * spec.simulated,
            f"  input: {' '.join(spec.bands)} at {spec.size / spec.side:.3g} m or finer",
        ]
        for target, s in zip(spec.targets, spec.scores.values(), strict=False):
            lines.append(
                f"  {target.name}{f' [{target.units}]' * bool(target.units)}, {SPLIT}: MAE "
                f"{s['mae']:.3g}, RMSE {s['rmse']:.3g}, r {s['r']:.2f}, 90% intervals cover "
                f"{s['coverage_90']:.0%} ({s['plots']:.0f} plots)"
            )
        return "\n".join(lines)

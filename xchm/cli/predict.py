"""``xchm predict``."""

import sys
from argparse import Namespace

import numpy as np
import xarray as xr

import xchm
from xchm.assessment.streaming import read, sweep, tiling
from xchm.assessment.summaries import MUCH_UNFAMILIAR
from xchm.cli.inputs import open_imagery, orthophoto, running
from xchm.errors import XchmError
from xchm.grid import Window
from xchm.mapping.predict import find_any_model
from xchm.mapping.storage.cog import check_cog_folder
from xchm.mapping.storage.folder import open_folder
from xchm.mapping.storage.layout import Layout
from xchm.mapping.storage.maps import write_map
from xchm.model import Model
from xchm.model.plots import PlotModel


def run(options: Namespace) -> None:
    if not (options.output or options.cog or options.dry_run):
        raise XchmError("Say where the map goes, with --output map.zarr or --cog FOLDER.")
    model = find_any_model(options.model)
    settings = {name: getattr(options, name) for name in ("precision", "device", "period")}
    sizes = options.chunks or [None]
    settings["chunks"] = sizes[0] if len(sizes) == 1 else tuple(sizes)
    with running(options):
        if isinstance(model, PlotModel):
            cube, settings["bands"] = orthophoto(options), options.bands
        else:
            cube = open_imagery(options, bands=model.spec.bands, resolution=model.spec.resolution)
        if options.dry_run:
            print(xchm.plan(cube, model, **settings))
            return
        result = xchm.predict(cube, model, **settings)
        if options.cog:
            check_cog_folder(result, open_folder(options.cog, None), options.overwrite)
        if options.output:
            store = open_folder(options.output, None)
            written = write_map(store, Layout.of(result), options.overwrite, options.assume_same)
            print(f"Wrote {store}" if written else f"{store} already holds this map.")
            result = xchm.open_map(options.output)
            _warn_if_foreign(result, model)
        if options.cog:
            for name in xchm.to_cog(result, options.cog, overwrite=options.overwrite):
                print(f"Wrote {name}")


def _warn_if_foreign(result: xr.Dataset, model: Model) -> None:
    """From the two layers that are quickest to read. Some tiles may be an earlier run's."""
    if isinstance(model, PlotModel):
        evidence, least, mend = model.spec.targets[0].name, -np.inf, "add plots from there"
    else:
        evidence, least = "n_obs", model.spec.min_slots
        mend = "fine-tune on local labels with --init"
    layers = result["unfamiliar"].variable, result[evidence].variable

    def count(window: Window) -> np.ndarray:
        flags, seen = read(layers, window)
        return np.count_nonzero([flags == 1, seen >= least], (-2, -1))

    flagged, mapped = np.sum(list(sweep(count, list(tiling(layers[0]).values()), "Checking")), 0)
    if (share := np.max(flagged / np.maximum(mapped, 1))) > MUCH_UNFAMILIAR:
        print(
            f"xchm: {share:.0%} of the imagery is unlike the model's training data, and is flagged "
            f"as unfamiliar. Don't trust the map there; {mend}.",
            file=sys.stderr,
        )

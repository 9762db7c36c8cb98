"""What each command does with its options."""

import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr
from dask.system import CPU_COUNT

import xchm
from xchm.assessment.summary import MUCH_UNFAMILIAR
from xchm.assessment.validated_map import map_windows, read_window, tiling
from xchm.core.display import number
from xchm.core.files import atomic_write, public_name, user_path
from xchm.core.remote import redact
from xchm.core.windows import Window
from xchm.drone.field_plots import variable_name
from xchm.drone.plot_model import PlotModel
from xchm.errors import CubeError, StoreError, XchmError
from xchm.model.model import Model, find_any_model, find_model
from xchm.reference.sources import KEYWORDS, lonlat_bounds
from xchm.storage.folder import open_folder
from xchm.storage.geotiff import check_cog_folder
from xchm.storage.layout import Layout
from xchm.storage.zarr_store import write_map
from xchm.training.sites import label_options_for

_REPORT_OPTIONS = "dem", "stands", "title", "overwrite", "include_seen", "show_plots"
_SEARCH = "collection", "bbox", "geometry", "datetime", "bands", "crs", "resolution", "ids", "skip"
_SCORES = "mae", "rmse", "r", "coverage_90"
_FILES = "scores.csv", "tests.csv", "methods.png"


def run(options: Namespace) -> None:
    if options.command in ("fit", "calibrate"):
        with running(options):
            train_and_save(options, lambda: _train(options))
    else:
        {"predict": run_predict, "report": run_report}.get(options.command, run_plots)(options)


def _train(options: Namespace) -> Model:
    flags = {"dates" if name == "slots" else name: value for name, value in vars(options).items()}
    settings = {
        n: v for n, v in _options_of(xchm.fit, flags).items() if n not in {"init", *KEYWORDS}
    }
    label_options = label_options_of(options)
    reference = options.reference[0] if len(options.reference) == 1 else options.reference
    start = find_model(options.init) if options.init else None
    search: dict[str, Any] = {}
    if start:
        search |= {"bands": start.spec.bands, "resolution": start.spec.resolution}
    if not (options.bbox or options.geometry or is_cube(options.source)):
        search["bbox"] = lonlat_bounds(reference, label_options_for(start, label_options))
    cube = open_imagery(options, **search)
    if start and options.command == "calibrate":
        return xchm.calibrate(cube, start, reference, **settings, **label_options)
    return xchm.fit(cube, reference, init=start, **settings, **label_options)


def run_predict(options: Namespace) -> None:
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
    """Read the stored flags, because some tiles may be an earlier run's."""
    if isinstance(model, PlotModel):
        evidence, least, mend = model.spec.targets[0].name, -np.inf, "add plots from there"
    else:
        evidence, least = "n_obs", model.spec.min_slots
        mend = "fine-tune on local labels with --init"
    layers = result["unfamiliar"].variable, result[evidence].variable

    def count(window: Window) -> np.ndarray:
        flags, seen = read_window(layers, window)
        return np.count_nonzero([flags == 1, seen >= least], (-2, -1))

    flagged, mapped = np.sum(
        list(map_windows(count, list(tiling(layers[0]).values()), "Checking")), 0
    )
    if (share := np.max(flagged / np.maximum(mapped, 1))) > MUCH_UNFAMILIAR:
        print(
            f"xchm: {share:.0%} of the imagery is unlike the model's training data, and is flagged "
            f"as unfamiliar. Don't trust the map there; {mend}.",
            file=sys.stderr,
        )


def run_report(options: Namespace) -> None:
    data = xchm.open_map(options.map)
    years = data["year"].values.tolist() if "year" in data.dims else []
    if options.year is not None or (len(years) > 1 and (options.reference or options.stands)):
        if options.year not in years:
            raise XchmError(f"--year takes one of the map's years, {years}; got {options.year}.")
        data = data.sel(year=options.year)
    clouds = options.clouds
    with quietly(options), xchm.set_options(model=options.model):
        path = xchm.report(
            data,
            options.output,
            options.reference or None,
            clouds=open_cube(clouds) if clouds and is_cube(clouds) else clouds,
            **{name: getattr(options, name) for name in _REPORT_OPTIONS},
            **label_options_of(options),
        )
    print(f"Wrote {path}")


def run_plots(options: Namespace) -> None:
    flags = {name.removeprefix("reference_"): value for name, value in vars(options).items()}
    keywords = _options_of(xchm.fit_plots, flags) | _options_of(xchm.compare_methods, flags)
    pairs = (text.partition("=") for text in options.targets)
    keywords["targets"] = {a if b else variable_name(a): b or a for a, _, b in pairs}
    if len(keywords["targets"]) < len(options.targets):
        raise XchmError("Two targets have one name. Name them, as --targets dry='AGB (g)'.")
    if "units" in keywords:
        keywords["units"] = dict(text.partition("=")[::2] for text in keywords["units"])
    if keywords.get("hold_out") == "none":
        keywords["hold_out"] = False
    with quietly(options):
        (_fit if options.command == "fit-plots" else _compare)(options, keywords)


def _fit(options: Namespace, keywords: dict[str, Any]) -> None:
    train_and_save(options, lambda: xchm.fit_plots(options.ortho, options.plots, **keywords))


def _compare(options: Namespace, keywords: dict[str, Any]) -> None:
    paths = [Path(options.output, name) for name in _FILES if options.output]
    with ExitStack() as stack:
        drafts = [stack.enter_context(atomic_write(path, options.overwrite)) for path in paths]
        table = xchm.compare_methods(options.ortho, options.plots, **keywords)
        tests = table[["difference", "p_better", "p_equivalent", "p_worse"]].drop_vars("units")
        tests = tests.to_dataframe().query("model != other")
        print(_as_in_the_paper(table))
        if len(tests):
            print(f"\nChances that the MAE is lower, equivalent or higher\n{tests.round(3)}")
        if drafts:
            table.drop_dims(["split", "other"]).drop_vars("units").to_dataframe().to_csv(drafts[0])
            tests.to_csv(drafts[1])
            xchm.plot(table).savefig(drafts[2], format="png", dpi=150)
    for path in paths:
        print(f"Wrote {path}")


def _as_in_the_paper(table: xr.Dataset) -> str:
    rows, parts = table.drop_dims(["split", "other"]).to_dataframe(), []
    grounds = {"": table.attrs["split"], "site_": f"Site {table.attrs.get('held_out_site')}"}
    for prefix, title in grounds.items():
        if f"{prefix}mae" in rows:
            shown = rows.select_dtypes("number").map(number)
            cells = {n: shown[prefix + n] + " ± " + shown[f"{prefix}{n}_std"] for n in _SCORES}
            parts.append(f"{title}\n{pd.DataFrame(cells).to_string()}")
    return "\n\n".join(parts)


def train_and_save(options: Namespace, train: Callable[[], Model]) -> None:
    model = None
    try:
        # The file is begun first, so that one that can't be written is refused before the training.
        with atomic_write(options.output, options.overwrite) as draft:
            model = train()
            draft.write_bytes(model.to_bytes())
    except OSError as error:
        if model is None:
            raise
        model.save(spare := Path(mkdtemp(prefix="xchm-model-"), Path(options.output).name))
        raise StoreError(f"{error} The model is not lost: copy it from {spare}.") from None
    print(model)
    print(f"Wrote {options.output}")


def open_imagery(options: Namespace, **defaults: Any) -> xr.Dataset:
    """Search or open the imagery. ``defaults`` stand in for search options that weren't given."""
    given = {name: value for name in _SEARCH if (value := getattr(options, name)) is not None}
    radiometry = {"offset": options.offset, "level": options.level}
    if not is_cube(options.source):
        return xchm.open_stac(options.source, **defaults | given, **radiometry)
    if given:
        raise XchmError(f"{next(iter(given))}= is for a search, and a stored cube is taken whole.")
    cube = open_cube(options.source)
    is_stated = any(value is not None for value in radiometry.values())
    return xchm.prepare(cube, **radiometry) if is_stated else cube


def orthophoto(options: Namespace) -> Any:
    flags = [name for name in (*_SEARCH, "offset", "level", "dry_run") if name != "bands"]
    if given := [name for name in flags if getattr(options, name)]:
        raise XchmError(f"--{given[0].replace('_', '-')} is for Sentinel-2, not an orthophoto.")
    if options.source == "earth-search":
        raise XchmError("This model maps an orthophoto. Name it with --source ortho.tif.")
    return options.source


def open_cube(path: str) -> xr.Dataset:
    try:
        return xr.open_dataset(user_path(path), chunks={})
    except (OSError, ValueError) as error:
        raise CubeError(f"Can't open {public_name(path)} ({redact(error)}).") from None


def label_options_of(options: Namespace) -> dict[str, Any]:
    """Pick the reference's options. ``--crs`` is the imagery's."""
    flags = {n.removeprefix("reference_"): v for n, v in vars(options).items() if n != "crs"}
    return {name: value for name, value in flags.items() if name in KEYWORDS}


def _options_of(function: Any, flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in function.__kwdefaults__}


def is_cube(source: str) -> bool:
    return source.lower().rstrip("/").endswith((".zarr", ".nc", ".nc4"))


def quietly(options: Namespace) -> AbstractContextManager[None]:
    return xchm.set_options(progress=False) if options.quiet else nullcontext()


@contextmanager
def running(options: Namespace) -> Iterator[None]:
    if options.workers is not None and options.workers < 1:
        raise XchmError(f"--workers must be at least 1; got {options.workers}.")
    with quietly(options), _scheduler(options.scheduler, options.workers):
        yield


def _scheduler(name: str, workers: int | None) -> AbstractContextManager[Any]:
    if name in ("threads", "synchronous", "sync"):
        return dask.config.set(scheduler=name, num_workers=workers)

    from distributed import Client

    if name == "processes":
        # A worker's share of memory may be less than its one tile needs.
        size = {"n_workers": workers or CPU_COUNT, "threads_per_worker": 1, "memory_limit": None}
        # Ctrl-C reaches the workers too, and each would print a traceback. They inherit this.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return Client(**size, dashboard_address="127.0.0.1:0")
        finally:
            signal.signal(signal.SIGINT, handler)
    if name.endswith(".json"):
        return Client(scheduler_file=name)
    if ":" not in name:
        raise XchmError(
            "--scheduler takes threads, synchronous, processes, an address such as "
            f"tcp://host:8786, or a scheduler's .json file; got {name!r}."
        )
    return Client(name)

"""``xchm fit-plots`` and ``xchm compare-methods``."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

import xchm
from xchm.cli.inputs import quietly
from xchm.cli.saving import train_and_save
from xchm.errors import XchmError
from xchm.files import staged
from xchm.pages import number
from xchm.reference.plots import variable_name
from xchm.training.plots.fit import KEYWORDS

_OWN = "size", "method", "methods", "hold_out"
_FILES = "scores.csv", "tests.csv", "methods.png"


def run(options: Namespace) -> None:
    flags = {name.removeprefix("reference_"): value for name, value in vars(options).items()}
    keywords = {name: value for name, value in flags.items() if name in {*_OWN, *KEYWORDS}}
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
        drafts = [stack.enter_context(staged(path, options.overwrite)) for path in paths]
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
            cells = {
                name: rows[prefix + name].map(number)
                + " ± "
                + rows[f"{prefix}{name}_std"].map(number)
                for name in ("mae", "rmse", "r", "coverage_90")
            }
            parts.append(f"{title}\n{pd.DataFrame(cells).to_string()}")
    return "\n\n".join(parts)

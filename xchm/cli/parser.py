"""The commands and their options."""

import re
import sys
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from xchm.networks.registry import ARCHITECTURES, PLOT_METHODS

_FLAGS = (
    "aggregate|architecture|assume_same|balance|bands|bbox|buffer|cache|ceiling|cell|chunks|"
    "collection|column|crs|dates|datetime|device|geometry|ids|include_seen|init|layer|level|"
    "max_steps|members|night|offset|overwrite|period|power_beams|precision|resolution|rh|"
    "seed|sensitivity|skip|slack|split|target|units|"
    "hold_out|method|pretrained|site_column|size|skip_outside|targets"
)


def as_flags(message: str, of_reference: bool = False) -> str:
    """Reword the library's advice for the shell.

    >>> as_flags("Pass overwrite=True, skip=['S2A_1'] or bbox=.")
    'Pass --overwrite, --skip S2A_1 or --bbox.'
    """

    def flag(found: re.Match[str]) -> str:
        value = re.sub(r"[\[\]',]", "", found[2] or "").removeprefix("True").removeprefix("...")
        names = {"dates": "slots", "crs": "reference-crs" if of_reference else "crs"}
        return f"--{names.get(found[1], found[1].replace('_', '-'))} {value}".strip()

    message = message.replace("xchm.set_options(model=...)", "--model")
    return re.sub(rf"(?<![\w(/])({_FLAGS})=(\[[^]]*\]|'[^']*'|\w+|\.\.\.)?", flag, message)


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="xchm", description="Canopy height maps with honest error bars from Sentinel-2."
    )
    parser.add_argument("--version", action="version", version=version("xchm"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, about, add_options in (
        ("demo", "Train and map on a simulated forest, offline.", _demo),
        ("fit", "Train a model on LiDAR, GEDI or plots. Repeat the command to resume it.", _fit),
        ("calibrate", "Give a model the error bars of new labels.", _calibrate),
        ("fit-plots", "Train a model on a drone's orthophoto and field plots.", _fit_plots),
        ("compare-methods", "Score the methods for field plots against each other.", _compare),
        ("predict", "Map a region or an orthophoto. Repeat the command to resume it.", _predict),
        ("report", "Write an HTML file about a map and its errors.", _report),
        ("info", "Describe a model file or a map, finished or not.", _info),
    ):
        command = commands.add_parser(name, help=about, description=about)
        command.register("action", None, _Once)
        add_options(command)
    return parser


class _Once(Action):
    """Store an option's value. By itself argparse drops all but the last without a word."""

    def __call__(
        self, parser: ArgumentParser, options: Namespace, values: Any, flag: str | None = None
    ) -> None:
        given = vars(options).setdefault("_given", set())
        if self.dest in given and self.nargs == "+":
            values = [*getattr(options, self.dest), *values]
        elif self.dest in given and (self.dest == "source" or self.metavar == "FILE"):
            advice = " Put all items in one folder or catalogue." if self.dest == "source" else ""
            parser.error(f"{flag} is given twice, but takes one value.{advice}")
        elif self.dest in given:
            print(f"xchm: {flag} is given twice, and the last one counts.", file=sys.stderr)
        given.add(self.dest)
        setattr(options, self.dest, values)


def _demo(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path, help="a new or empty folder (default: a new xchm-demo*)")
    add("--size", type=int, default=288, help="the side in pixels (default: %(default)s)")
    add("--steps", type=int, default=70, help="each member's steps (default: %(default)s)")


def _fit(parser: ArgumentParser) -> None:
    parser.add_argument("--init", metavar="FILE", help="a model to fine-tune")
    add = _labels(parser)
    add("--target", help="the name of the mapped variable (default: height)")
    add("--aggregate", metavar="HOW", help="mean (default), max, median or a percentile, as p95")
    add("--cell", type=float, metavar="M", help="point clouds: the cell of the highest point")
    add("--rh", type=int, metavar="N", help="GEDI: the relative height (default: 98)")
    add("--slack", type=float, metavar="M", help="the positions' error (default: 10 for GEDI)")
    add = parser.add_argument_group("training", argument_default=SUPPRESS).add_argument
    add("--architecture", help=f"{', '.join(ARCHITECTURES)} or a plug-in (default: convlstm)")
    add("--members", type=int, metavar="N", help="networks in the ensemble (default: 6)")
    add("--slots", type=int, metavar="N", help="the most date slots in a year (default: 40)")
    add("--split", help="blocks (default), random, or a file of polygons to test in")
    add("--buffer", type=float, metavar="M", help="around held-out ground")
    add("--balance", type=float, help="0 (default) to 1: how much more tall trees count")
    add("--recipe", choices=["default", "paper", "paper-mse"], help="whose training settings")
    add("--max-steps", type=int, metavar="N", help="each member's training steps")


def _calibrate(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--model", dest="init", required=True, metavar="FILE", help="the model to start from"
    )
    _labels(parser)


def _labels(parser: ArgumentParser) -> Callable[..., object]:
    """Add what ``fit`` and ``calibrate`` share, and give the way to add reference options."""
    add = parser.add_argument
    add("reference", nargs="+", help="files or a folder; by default their bounds are the region")
    add("-o", "--output", required=True, metavar="FILE", help="the model file to write")
    add("--overwrite", action="store_true", help="replace that file")
    add("--cache", metavar="FOLDER", help="for imagery and checkpoints (default: a temporary one)")
    add("--seed", type=int, default=0, help="(default: 0)")
    _imagery(parser)
    _running(parser)
    return _reading(parser)


def _reading(parser: ArgumentParser) -> Callable[..., object]:
    add = parser.add_argument_group("reference", argument_default=SUPPRESS).add_argument
    add("--units", help="if it doesn't say; heights are converted to metres")
    add("--reference-crs", metavar="CRS", help="if it doesn't say")
    add("--column", help="a table's column of values")
    add("--layer", help="a table's sheet or layer")
    add("--ceiling", type=float, help="drop labels above this")
    add("--sensitivity", type=float, help="GEDI: the lowest that is kept (default: 0.9)")
    add("--power-beams", action="store_true", help="GEDI: keep only these")
    add("--night", action="store_true", help="GEDI: keep only shots at night")
    return add


def _fit_plots(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FILE", help="the model file to write")
    _plots(parser)("--method", choices=PLOT_METHODS, help="(default: forest)")


def _compare(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FOLDER", help="for the tables and the figure")
    add = _plots(parser)
    add("--methods", nargs="+", choices=PLOT_METHODS, help="(default: all)")
    add("--site-column", metavar="COLUMN", help="the plots' sites (default: one per orthophoto)")
    add("--hold-out", metavar="SITE", help="its name or number, or none (default: the last)")


def _plots(parser: ArgumentParser) -> Callable[..., object]:
    """Add what the commands for field plots share, and give the way to add training options."""
    add = parser.add_argument
    add("ortho", nargs="+", help="GeoTIFF orthophotos, one for each site")
    add("--plots", required=True, metavar="FILE", help="a CSV, Excel or vector file")
    add("--targets", required=True, nargs="+", metavar="COLUMN", help="or NAME=COLUMN")
    add("--overwrite", action="store_true", help="replace the output")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group("input", argument_default=SUPPRESS).add_argument
    add("--size", type=float, metavar="M", help="a plot's side (default: the polygons', or 1)")
    add("--bands", nargs="+", metavar="BAND", help="in the file's order, if it doesn't say")
    add("--units", nargs="+", metavar="NAME=UNITS", help="if the columns' names don't say")
    add("--reference-crs", metavar="CRS", help="the plots', if not the orthophoto's")
    add("--layer", help="the plots' sheet or layer")
    add("--skip-outside", action="store_true", help="leave out plots that no orthophoto shows")
    add = parser.add_argument_group("training", argument_default=SUPPRESS).add_argument
    add("--seed", type=int, help="(default: 0)")
    add("--device", help="cpu, cuda or cuda:1 (default: a GPU, if there is one)")
    add("--max-steps", type=int, metavar="N", help="networks: steps in each stage")
    add("--unlabelled", type=int, metavar="N", help="networks: the most unlabelled tiles")
    add("--trials", type=int, metavar="N", help="pseudolabel: runs of t-SNE (default: 10)")
    add("--pretrained", metavar="FOLDER", help="pseudolabel: weights (default: the model hub)")
    return add


def _predict(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--model", metavar="FILE", help="a path or URL (default: $XCHM_MODEL)")
    add("-o", "--output", metavar="STORE", help="the Zarr store to write: a folder or a URL")
    add("--cog", metavar="FOLDER", help="write cloud-optimised GeoTIFFs here, too or instead")
    add("--dry-run", action="store_true", help="only print tiles, bytes to read and time")
    add("--overwrite", action="store_true", help="replace another map")
    add("--assume-same", action="store_true", help="resume with imagery not provably the same")
    add("--precision", choices=["auto", "exact"], default="auto", help="(default: auto)")
    add("--chunks", type=int, nargs="+", metavar="PX", help="the tile size (default: up to 512)")
    _imagery(parser)
    _running(parser)


def _report(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("map", help="a Zarr store from xchm predict: a path or URL")
    add("reference", nargs="*", help="files or a folder to score it against")
    add("-o", "--output", default="report.html", metavar="FILE", help="(default: %(default)s)")
    add("--overwrite", action="store_true", help="replace that file")
    add("--title", help="the page's heading")
    add("--target", help="of a map with several")
    add("--year", type=int, help="of a map with several")
    add("--dem", metavar="FILE", help="for the error by slope and aspect")
    add("--clouds", metavar="FILE", help="a cube (.zarr or .nc) or a raster of cloud cover")
    add("--stands", metavar="FILE", help="polygons, for a table of their means")
    add("-m", "--model", metavar="FILE", help="the map's, to leave its plots out of the scores")
    add("--show-plots", action="store_true", help="draw where the reference's plots are")
    add("--include-seen", action="store_true", help="score the pixels trained on too")
    add("-q", "--quiet", action="store_true", help="show no progress")
    _reading(parser)


def _info(parser: ArgumentParser) -> None:
    parser.add_argument("path", help="a path or URL")


def _imagery(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("imagery").add_argument
    add(
        "--source",
        default="earth-search",
        help="earth-search (default), planetary-computer, cdse, a STAC API, catalogue or folder "
        "of items, SAFE products, a cube (.zarr or .nc), or an orthophoto",
    )
    add("--collection", help="such as c1-l2a or l1c (default: sentinel-2-l2a)")
    add("--bbox", nargs=4, type=float, metavar=("W", "S", "E", "N"), help="the region in degrees")
    add("--geometry", "--region", metavar="FILE", help="the region as a vector file")
    add("--datetime", "--dates", metavar="DATES", help="such as 2023 or 2023-04/2023-10")
    add("--period", choices=["year", "all"], help="for over a year: each year apart, or pooled")
    add("--bands", nargs="+", metavar="BAND", help="(default: the model's, or all)")
    add("--crs", help="such as EPSG:3035 (default: the items' own)")
    add("--resolution", type=float, metavar="M", help="(default: the model's, or the items')")
    add("--offset", type=int, choices=[0, 1000], help="where metadata and pixels leave it open")
    add("--level", type=str.upper, choices=["L1C", "L2A"], help="if the imagery doesn't say")
    add("--ids", type=Path, metavar="FILE", help="take only the items listed in this file")
    add("--skip", nargs="+", metavar="ID", help="items, or all that are unreadable or ambiguous")


def _running(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add(
        "--scheduler",
        default="threads",
        help="threads (default), synchronous, processes (a local cluster), or a Dask "
        "scheduler's address or file",
    )
    add("--workers", type=int, metavar="N", help="threads or processes (default: one a core)")
    add("--device", help="cpu, cuda or cuda:1 (default: the GPUs, if there are any)")
    add("-q", "--quiet", action="store_true", help="show no progress")

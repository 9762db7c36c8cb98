"""The ``xchm`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from xchm.errors import XchmError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="xchm", description="Canopy height maps with honest error bars from Sentinel-2."
    )
    parser.add_argument("--version", action="version", version=version("xchm"))
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Train and map on a simulated forest, offline."
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument(
        "folder", nargs="?", type=Path, help="a new or empty folder (default: a new xchm-demo*)"
    )
    demo.add_argument("--size", type=int, default=288, help="pixels a side (default: %(default)s)")
    demo.add_argument("--steps", type=int, default=70, help="steps a member (default: %(default)s)")
    options = parser.parse_args(arguments)

    from xchm.cli.demo import run

    try:
        run(options.folder, options.size, options.steps)
    except (XchmError, OSError) as error:
        print(f"xchm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("xchm: interrupted", file=sys.stderr)
        return 130
    return 0

"""The ``xchm`` command."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from xchm.cli.arguments import as_flags, make_parser
from xchm.errors import LabelError, XchmError

INTERRUPTED = 130
_MODULES = {"calibrate": "fit", "fit-plots": "plots", "compare-methods": "plots"}


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        module = _MODULES.get(options.command, options.command)
        import_module(f"xchm.cli.{module}").run(options)
    except (XchmError, OSError) as error:
        print(f"xchm: {as_flags(str(error), isinstance(error, LabelError))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = options.command in ("fit", "predict") and not vars(options).get("dry_run")
        print("\nxchm: interrupted." + " Repeat the command to resume." * resumes, file=sys.stderr)
        return INTERRUPTED
    return 0


def script() -> None:
    status = main()
    if status == INTERRUPTED:
        # Python would wait for the tiles under way, for minutes. No write is ever left half done.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)

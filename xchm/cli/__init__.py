"""The ``xchm`` command."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

from xchm.cli.parser import as_flags, make_parser
from xchm.errors import LabelError, XchmError, XchmWarning

INTERRUPTED = 130
_RUNNERS = {"demo": "xchm.cli.demo:run", "info": "xchm.cli.info:run_info"}


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        with _plain_warnings():
            resolve_name(_RUNNERS.get(options.command, "xchm.cli.commands:run"))(options)
    except (XchmError, OSError) as error:
        print(f"xchm: {as_flags(str(error), isinstance(error, LabelError))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        resumes = options.command in ("fit", "predict") and not vars(options).get("dry_run")
        advice = " Repeat the command to resume." if resumes else ""
        print(f"\nxchm: interrupted.{advice}", file=sys.stderr)
        return INTERRUPTED
    return 0


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show our warnings as sentences, without a line of source code."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any) -> None:
        if issubclass(category, XchmWarning):
            print(f"xchm: {as_flags(str(message))}", file=sys.stderr)
        else:
            show_other(message, category, *details)

    with warnings.catch_warnings(action="default", category=XchmWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def script() -> None:
    status = main()
    if status == INTERRUPTED:
        # Python would wait for the tiles under way, for minutes. No write is ever left half done.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)

"""Show things to the user: progress bars, notices, and HTML pages."""

import logging
import math
import sys
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any, TextIO

from xchm.options import OPTIONS


def progress_bar(title: str, over: Iterable[Any] | None = None, **options: Any) -> Any:
    """Make a tqdm bar with these ``options``. It is hidden if the user turned progress off."""
    return _tqdm()(over, title, file=_stream(), disable=not OPTIONS["progress"], **options)


def notice(text: str) -> None:
    """Tell the user something that is not an error or a warning."""
    logging.getLogger("xchm").info(text)
    if OPTIONS["progress"]:
        print(text, file=_stream())


def render(template: str, **values: Any) -> str:
    """Fill an HTML template. Every value is escaped."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("xchm", "templates")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters |= {"number": number, "percent": percent}
    return pages.get_template(template).render(values)


def number(value: Any) -> str:
    """Format a number with three significant digits, or with all digits before the point.

    >>> [number(value) for value in (12345.6, 23.456, -0.012345, 2, 0, math.nan)]
    ['12,346', '23.5', '-0.0123', '2.00', '0', '–']
    """
    if not math.isfinite(value := float(value)):
        return "–"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value))), 0), 6)}f}" if value else "0"


def percent(share: Any) -> str:
    return f"{float(share):.0%}" if math.isfinite(share) else "–"


def _stream() -> TextIO:
    """Choose stderr, except in a notebook, which would show it in red like an error."""
    return sys.stdout if "ipykernel" in type(sys.stdout).__module__ else sys.stderr


@cache
def _tqdm() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # It draws with text then.
        from tqdm.auto import tqdm
    return tqdm

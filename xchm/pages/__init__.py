"""HTML from the templates beside this file. Every value is escaped."""

import math
from typing import Any


def render(template: str, **values: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("xchm", "pages")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters |= {"number": number, "percent": percent}
    return pages.get_template(template).render(values)


def number(value: Any) -> str:
    """
    >>> [number(value) for value in (12345.6, 23.456, -0.012345, 2, 0, math.nan)]
    ['12,346', '23.5', '-0.0123', '2.00', '0', '–']
    """
    if not math.isfinite(value := float(value)):
        return "–"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value))), 0), 6)}f}" if value else "0"


def percent(share: Any) -> str:
    return f"{float(share):.0%}" if math.isfinite(share) else "–"

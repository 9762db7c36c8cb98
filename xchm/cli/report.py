"""``xchm report``."""

from argparse import Namespace

import xchm
from xchm.cli.inputs import is_cube, open_cube, quietly, reading_of
from xchm.errors import XchmError

_PASSED = "dem", "stands", "title", "overwrite", "include_seen", "show_plots"


def run(options: Namespace) -> None:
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
            **{name: getattr(options, name) for name in _PASSED},
            **reading_of(options),
        )
    print(f"Wrote {path}")

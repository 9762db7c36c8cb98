"""``xchm fit`` and ``xchm calibrate``."""

from argparse import Namespace
from typing import Any

import xchm
from xchm.cli.inputs import is_cube, open_imagery, reading_of, running
from xchm.cli.saving import train_and_save
from xchm.mapping.predict import find_model
from xchm.model import Model
from xchm.reference.opening import lonlat_bounds
from xchm.training import recipe
from xchm.training.plan import reading_for

_OWN = "architecture members split buffer recipe seed period device cache"
_SETTINGS = {*_OWN.split(), *recipe.KEYWORDS}


def run(options: Namespace) -> None:
    with running(options):
        train_and_save(options, lambda: _train(options))


def _train(options: Namespace) -> Model:
    flags = {"dates" if name == "slots" else name: value for name, value in vars(options).items()}
    settings = {name: value for name, value in flags.items() if name in {"dates", *_SETTINGS}}
    reading = reading_of(options)
    reference = options.reference[0] if len(options.reference) == 1 else options.reference
    start = find_model(options.init) if options.init else None
    search: dict[str, Any] = {}
    if start:
        search |= {"bands": start.spec.bands, "resolution": start.spec.resolution}
    if not (options.bbox or options.geometry or is_cube(options.source)):
        search["bbox"] = lonlat_bounds(reference, reading_for(start, reading))
    cube = open_imagery(options, **search)
    if start and options.command == "calibrate":
        return xchm.calibrate(cube, start, reference, **settings, **reading)
    return xchm.fit(cube, reference, init=start, **settings, **reading)

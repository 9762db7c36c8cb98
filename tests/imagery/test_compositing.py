"""The kernel that fills a slot, against the same in plain NumPy."""

import numpy as np
import pytest

from xchm.errors import CubeError
from xchm.imagery.compositing import fill_slot
from xchm.imagery.radiometry import SCALE, Radiometry, mosaic

BANDS, ACQUISITIONS = ("B03", "B04", "B08"), [(2,), (0, 3), (1,)]
ZERO, SOME = np.zeros(4), np.array([0.0, 1000, 1000, 0])


def filled_by_numpy(values, radiometry, wanted):
    result, holes = np.zeros(values.shape[1:], np.int16), wanted.copy()
    for steps in ACQUISITIONS:
        numbers = np.stack(
            [
                mosaic(radiometry.decode(values[step, i], band, step) for step in steps)
                for i, band in enumerate(BANDS)
            ]
        )
        valid = holes & np.isfinite(numbers).all(0) & numbers.any(0)
        result[:, valid] = np.rint(numbers[:, valid].clip(1, 32767))
        holes &= ~valid
    return result


@pytest.mark.parametrize(
    ("dtype", "radiometry"),
    [
        ("uint16", Radiometry(1, ZERO, SOME, {"B04": 1234})),
        (">i4", Radiometry(1, ZERO, SOME, {"B04": -1})),
        ("float32", Radiometry(SCALE, ZERO, ZERO, {"B08": 0.1234}, zero_is_valid=True)),
        ("float64", Radiometry(SCALE, SOME, SOME, {})),
    ],
)
def test_a_slot_is_filled_as_numpy_would(dtype, radiometry):
    generator, shape = np.random.default_rng(0), (4, 3, 40, 37)
    numbers = generator.uniform(1001, 9000, shape)
    odd = [0, 0.4, 1, 999, 1000, 1000.6, 1234, 32767, 33767.6, 40000, 65535]
    odd += [] if dtype == "uint16" else [-1, -999, -1000]
    odd += [np.nan, np.inf, -np.inf] if "float" in dtype else []
    spoilt = generator.random(shape) < np.linspace(-0.1, 0.3, 40)[:, None]
    numbers[spoilt] = generator.choice(odd, spoilt.sum())
    numbers[:, :, 5, :9] = radiometry.offset[:, None, None]  # Black in every band.
    values = (numbers / radiometry.gain).astype(dtype)
    wanted = np.ones(shape[2:], bool)
    wanted[2, 3:] = False
    expected = filled_by_numpy(values, radiometry, wanted)

    def fill(read, radiometry, into=None):
        into = np.zeros_like(expected) if into is None else into
        return fill_slot(into, BANDS, ACQUISITIONS, read, radiometry, wanted)

    def stored(band, step):
        return values[step, BANDS.index(band)]

    window = np.zeros((3, 50, 50), np.int16)[:, 3:43, 4:41]
    for found in (
        fill(stored, radiometry),
        fill(lambda *which: np.asfortranarray(stored(*which)), radiometry, window),
        fill(lambda *which: radiometry.decode(stored(*which), *which), None),
    ):
        np.testing.assert_array_equal(found, expected)


def test_a_full_slot_reads_no_more_and_an_impossible_median_is_refused():
    values = {2: np.full((40, 40), 0.05, np.float32)}
    arguments = BANDS, ACQUISITIONS, lambda _, step: values[step], Radiometry(SCALE, ZERO, ZERO, {})
    assert (fill_slot(np.zeros((3, 40, 40), np.int16), *arguments) == 500).all()
    for value, message in (500, "mixes digital numbers"), (-0.05, "came off twice"):
        values[2][:21] = value
        with pytest.raises(CubeError, match=message):
            fill_slot(np.zeros((3, 40, 40), np.int16), *arguments)

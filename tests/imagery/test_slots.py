import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import raw_cube
from xchm.imagery.acquisitions import Acquisition
from xchm.imagery.cube import inspect_cube
from xchm.imagery.readers import TileReader
from xchm.imagery.slots import make_slots, rank_acquisitions


def acquisitions_at(times, covers=None):
    times = pd.to_datetime(times).values
    covers = covers or [np.nan] * len(times)
    return [Acquisition(time, (i,), covers[i]) for i, time in enumerate(times)]


@given(st.sets(st.integers(0, 900), min_size=1, max_size=150), st.integers(1, 60))
def test_each_acquisition_is_in_one_slot_and_no_slot_is_empty(days, most):
    acquisitions = acquisitions_at(np.datetime64("2019-10-01") + np.array(sorted(days)))
    slots = make_slots(acquisitions, most)
    ranking = rank_acquisitions(acquisitions, slots)
    assert len(slots) <= most
    assert all(ranking)
    assert sorted(steps[0] for slot in ranking for steps in slot) == list(range(len(days)))


def test_a_dense_year_fills_forty_even_slots():
    slots = make_slots(acquisitions_at(pd.date_range("2023-01-02", "2023-12-31", freq="5D")), 40)
    assert len(slots) == 40
    assert {(last - first) % 365 + 1 for first, last in slots} == {5, 10}


def test_slots_follow_a_season_over_new_year_and_take_another_years_dates():
    slots = make_slots(
        acquisitions_at(["2018-11-15", "2018-12-15", "2019-01-15", "2019-02-15"]), 40
    )
    other = acquisitions_at(["2024-01-20", "2024-02-29", "2024-07-01", "2024-11-02", "2024-12-29"])
    assert rank_acquisitions(other, slots) == [[(3,)], [(4,)], [(0,)], [(1,)]]


def test_acquisitions_rank_by_cloud_cover_else_by_nearness_to_the_centre():
    times = ["2023-01-02", "2023-01-11", "2023-01-15"]
    assert rank_acquisitions(acquisitions_at(times), [(1, 21)]) == [[(1,), (2,), (0,)]]
    assert rank_acquisitions(acquisitions_at(times, [5, 80, 40]), [(1, 21)]) == [[(0,), (2,), (1,)]]


def test_each_pixel_takes_all_its_bands_from_its_best_valid_acquisition():
    values = np.array([[[100, 100, 100, 0]], [[200, 200, 0, 0]]], np.uint16)
    data = raw_cube(values, bands=["B04", "B08"], **{"eo:cloud_cover": ("time", [50, 1])})
    data["B08"] = data.B08.where((data.x != data.x[1]) | (data.time == data.time[0]), 0)
    for source in data, data.chunk(time=1, x=3):
        cube = inspect_cube(source, offset=0)
        ranking = rank_acquisitions(cube.acquisitions, [(1, 200), (201, 365)])
        pixels = TileReader(cube, cube.bands, [ranking]).read(0, [(slice(0, 1), slice(0, 4))])[0]
        assert pixels.tolist() == [[[[200, 100, 100, 0]]] * 2]

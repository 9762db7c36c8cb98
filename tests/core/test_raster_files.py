"""A raster that is read by windows behaves as an array."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from xchm.core.raster_files import SliceableArray, lazy_array

VALUES = np.arange(35, dtype=np.float32).reshape(5, 7)


@given(st.tuples(*(st.slices(size) | st.integers(0, size - 1) for size in VALUES.shape)))
def test_any_cut_gives_the_values_that_numpy_gives(cut):
    direct = SliceableArray(VALUES.__getitem__, VALUES.shape, VALUES.dtype)[cut]
    for found in direct, lazy_array(VALUES.__getitem__, VALUES.shape)[cut].compute():
        np.testing.assert_array_equal(found, VALUES[cut], strict=True)


def test_a_small_cut_reads_only_its_own_window():
    windows = []
    SliceableArray(lambda window: windows.append(window) or VALUES[window], (5, 7), "f4")[1:3, 4]
    assert windows == [(slice(1, 3), slice(4, 5))]

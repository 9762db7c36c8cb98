import numpy as np
import pytest

from xchm.uncertainty.calibration import calibrate, interval_factors
from xchm.uncertainty.metrics import scores


def draw(seed, size, noise):
    """The true variance is four times the square of the claimed one."""
    generator = np.random.default_rng(seed)
    claimed = generator.uniform(1, 10, size)
    return claimed, 2 * claimed * noise(generator, size)


def test_calibration_recovers_the_true_variance():
    calibration = calibrate(*draw(0, 200_000, lambda g, n: g.normal(size=n)), blocks=10_000)
    # A fifth of the way from the truth, 4 v², to the best plain rescaling, 22 v.
    expected = 0.8 * np.array([16, 100, 324]) + 0.2 * 22 * np.array([2, 5, 9])
    np.testing.assert_allclose(calibration(np.array([2.0, 5, 9])), expected, rtol=0.05)
    np.testing.assert_allclose(
        interval_factors(calibration.residual_quantiles, 0.95), (-1.92, 1.92), atol=0.04
    )
    assert calibration(np.array([1000.0])) > 50 * calibration(np.array([10.0]))
    assert (np.diff(calibration(np.geomspace(1e-3, 1e3, 5000))) > -1e-9).all()


def test_intervals_hold_for_skewed_errors():
    def skewed(generator, size):
        return generator.exponential(size=size) - 1

    calibration = calibrate(*draw(1, 20_000, skewed), blocks=10_000)
    claimed, errors = draw(2, 50_000, skewed)
    result = scores(0 * errors, calibration(claimed), errors, calibration.residual_quantiles)
    assert result["coverage_90"] == pytest.approx(0.9, abs=0.015)


def test_few_blocks_widen_the_intervals():
    errors = np.linspace(-1, 1, 2001)
    calibration = calibrate(np.ones(2001), errors, blocks=20)
    sigma = calibration(np.ones(1)).item() ** 0.5
    for level, raised in (0.5, 0.525), (0.8, 0.84), (0.96, 0.98):
        low, high = interval_factors(calibration.residual_quantiles, level)
        assert (low * sigma, high * sigma) == pytest.approx((-raised, raised), abs=1e-3)


def test_perfect_estimates_leave_a_positive_variance():
    assert calibrate(np.ones(9), np.zeros(9), 2)(np.ones(1)) > 0


def test_scores_by_hand():
    estimate, labels = np.array([1.0, 5, np.nan, 2]), np.array([2.0, 2, 1, np.nan])
    assert scores(estimate, np.ones(4), labels, (-2, 0, 2)) == pytest.approx(
        {"mae": 2, "rmse": 5**0.5, "bias": 1, "coverage_90": 0.5, "pixels": 2}
    )

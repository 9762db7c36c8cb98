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
    calibration = calibrate(*draw(0, 200_000, lambda g, n: g.normal(size=n)))
    np.testing.assert_allclose(calibration(np.array([2.0, 5, 9])), [16, 100, 324], rtol=0.05)
    np.testing.assert_allclose(
        interval_factors(calibration.residual_quantiles, 0.95), (-1.96, 1.96), atol=0.03
    )
    assert calibration(np.array([1000.0])) > 50 * calibration(np.array([10.0]))
    assert (np.diff(calibration(np.geomspace(1e-3, 1e3, 5000))) > -1e-9).all()


def test_intervals_hold_for_skewed_errors():
    def skewed(generator, size):
        return generator.exponential(size=size) - 1

    calibration = calibrate(*draw(1, 20_000, skewed))
    claimed, errors = draw(2, 50_000, skewed)
    result = scores(0 * errors, calibration(claimed), errors, calibration.residual_quantiles)
    assert result["coverage_90"] == pytest.approx(0.9, abs=0.015)


def test_perfect_estimates_leave_a_positive_variance():
    assert calibrate(np.ones(9), np.zeros(9))(np.ones(1)) > 0


def test_scores_by_hand():
    estimate, labels = np.array([1.0, 5, np.nan, 2]), np.array([2.0, 2, 1, np.nan])
    assert scores(estimate, np.ones(4), labels, (-2, 0, 2)) == pytest.approx(
        {"mae": 2, "rmse": 5**0.5, "bias": 1, "coverage_90": 0.5, "pixels": 2}
    )

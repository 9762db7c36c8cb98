import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.stats import norm

from xchm.uncertainty.calibration import Calibration, Residuals, calibrate, fit_residuals
from xchm.uncertainty.correlogram import fit_correlation
from xchm.uncertainty.metrics import model_scores


def draw(seed, size, noise=lambda g, n: g.normal(size=n)):
    """Rows for `calibrate`. The true variance is four times the square of the claimed one."""
    generator = np.random.default_rng(seed)
    claimed = generator.uniform(1, 10, size)
    return np.stack([np.zeros(size), claimed, 2 * claimed * noise(generator, size)])


def each_its_own(rows):
    return np.arange(rows.shape[1])


def test_calibration_recovers_the_true_variance():
    calibration = calibrate(rows := draw(0, 200_000), each_its_own(rows))
    # A tenth of the way from the truth, 4 v², to the best plain rescaling, 22 v.
    expected = 0.9 * np.array([16, 100, 324]) + 0.1 * 22 * np.array([2, 5, 9])
    np.testing.assert_allclose(calibration(np.array([2.0, 5, 9])), expected, rtol=0.05)
    np.testing.assert_allclose(calibration.residuals.factors(0.95), [[-1.93], [1.93]], atol=0.04)
    assert calibration(np.array([1000.0])) > 50 * calibration(np.array([10.0]))
    wide = np.geomspace(1e-3, 1e3, 5000)
    assert (np.diff(calibration(wide)) > 0).all()
    np.testing.assert_allclose(calibration.undo(calibration(wide)), wide, rtol=1e-6)


def test_intervals_hold_where_the_errors_shape_depends_on_the_estimate():
    def skewed_when_low(seed, size):
        generator = np.random.default_rng(seed)
        estimate = generator.uniform(0, 30, size)
        errors = np.where(estimate < 15, generator.exponential(size=size) ** 2 / 5, 0)
        errors = np.where(estimate < 15, errors, generator.normal(size=size))
        return np.stack([estimate, np.ones(size), estimate + errors])

    calibration = calibrate(rows := skewed_when_low(1, 20_000), each_its_own(rows))
    rows = skewed_when_low(2, 50_000)
    for part in rows[:, rows[0] < 10], rows[:, rows[0] > 20]:
        result = model_scores(part[0], calibration(part[1]), part[2], calibration.residuals)
        assert result["coverage_90"] == pytest.approx(0.9, abs=0.06)
    widths = np.diff(calibration.residuals.factors(0.5), axis=0)[0]
    assert widths[0] < 0.5 * widths[-1]


@pytest.mark.parametrize("earlier", [False, True])
def test_little_data_leaves_a_right_variance_nearly_alone_and_mends_a_wrong_one(earlier):
    """Sixty pixels in six blocks, each of which errs alike."""
    start = Calibration((1.0,), (4.0,), Residuals.gaussian()) if earlier else None
    blocks, losses, coverages = np.arange(60) // 10, {1: [], 3: []}, []
    for seed in range(100):
        generator = np.random.default_rng(seed)
        errors = 0.8 * generator.normal(size=60) + 0.6 * generator.normal(size=6)[blocks]
        for sigma, found in losses.items():
            rows = np.stack([0 * errors, np.full(60, 0.25 if earlier else 1), sigma * errors])
            calibration = calibrate(rows, blocks, start)
            ratio = calibration(rows[1, :1]).item() / sigma**2
            found.append(0.5 * (np.log(ratio) + 1 / ratio - 1))  # The likelihood that is lost.
            bounds = calibration.residuals.factors(0.9)[:, 0] * ratio**0.5
            coverages.append(np.diff(norm.cdf(bounds)).item())
    assert np.mean(losses[1]) < 0.015  # The plain mean square loses 0.022.
    assert np.mean(losses[3]) < 0.04  # No calibration loses 2.9.
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.03)


def test_few_blocks_widen_the_intervals():
    residuals = fit_residuals(np.zeros(2001), np.linspace(-1, 1, 2001), blocks=20)
    for level, raised in (0.5, 0.525), (0.8, 0.84), (0.96, 0.98):
        assert residuals.factors(level)[:, 0] == pytest.approx((-raised, raised), abs=1e-3)


def test_perfect_estimates_leave_a_positive_variance():
    rows = np.stack([np.zeros(9), np.ones(9), np.zeros(9)])
    assert calibrate(rows, np.arange(9) % 2)(np.ones(1)) > 0


def test_scores_by_hand():
    estimate, labels = np.array([1.0, 5, np.nan, 2]), np.array([2.0, 2, 1, np.nan])
    assert model_scores(
        estimate, np.ones(4), labels, Residuals((0,), ((-2, 0, 2),))
    ) == pytest.approx({"mae": 2, "rmse": 5**0.5, "bias": 1, "coverage_90": 0.5, "pixels": 2})


def held_out(field, every):
    """Scattered blocks of 24 px."""
    rows, columns = np.indices(field.shape)
    blocks = rows // 24 * 100 + columns // 24
    chosen = (rows // 24 + 3 * (columns // 24)) % every == 0
    return field[chosen], np.stack([blocks[chosen], rows[chosen], columns[chosen]], 1)


@pytest.mark.parametrize(("blur", "bias"), [(0, 0), (3, 0), (3, 0.7)])
def test_the_correlation_gives_the_variance_of_stand_means(blur, bias):
    generator = np.random.default_rng(0)
    smooth = gaussian_filter(generator.normal(size=(600, 600)), blur)
    field = smooth / smooth.std() + 0.5 * generator.normal(size=smooth.shape) + bias
    field /= np.sqrt(np.mean(field**2))
    correlation = fit_correlation(*held_out(field, 4), 10.0)
    offsets = np.abs(np.subtract.outer(np.arange(10), np.arange(10))).ravel()
    claimed = correlation(10.0 * np.add.outer(offsets, offsets)).mean()
    true = np.mean(field.reshape(60, 10, 60, 10).mean((1, 3)) ** 2)
    assert 0.8 * true < claimed < 1.25 * true + 0.015


def test_labels_too_sparse_to_show_it_leave_errors_correlated():
    generator = np.random.default_rng(0)
    places = np.stack([np.arange(80), *generator.integers(5000, size=(2, 80))], 1)
    correlation = fit_correlation(generator.normal(size=80), places, 10.0)
    assert correlation(np.array([50.0])) > 0.5

import numpy as np
import pytest
from scipy import stats

from svcr.ablation import results
from svcr.ablation.results import compare_to_baseline


@pytest.mark.parametrize("seed_noise", [0, 0.03])
def test_interval_covers_true_difference(seed_noise, monkeypatch):
    """Simulate three seeds. An image's sentences share one outcome, and most images are equally hard for both rows."""
    monkeypatch.setattr(results, "BOOTSTRAP_SAMPLE_COUNT", 150)
    random = np.random.default_rng(0)
    image_count = 400
    covered = []
    for _ in range(300):
        sentence_counts = random.integers(1, 12, image_count)
        difficulty = random.random((2, 1, image_count))
        difficulty[1, :, :300] = difficulty[0, :, :300]
        accuracy = np.array([0.55, 0.5])[:, None, None] + seed_noise * random.normal(size=(2, 3, 1))
        result = compare_to_baseline(*(difficulty < accuracy) * sentence_counts, sentence_counts)
        covered.append([result.low <= 5 <= result.high, result.images_low <= 5 <= result.images_high])
    full_coverage, image_only_coverage = np.mean(covered, 0)
    print(f"{full_coverage:.0%} with seeds, {image_only_coverage:.0%} over images alone")
    assert 0.92 <= full_coverage < 1
    assert (image_only_coverage < 0.88) == bool(seed_noise)


def test_interval_equals_paired_t_interval_without_image_noise():
    variant, baseline = np.array([60, 64, 71]), np.array([55, 56, 58])
    result = compare_to_baseline(variant[:, None].repeat(9, 1), baseline[:, None].repeat(9, 1), np.full(9, 100))
    expected = stats.ttest_rel(variant, baseline).confidence_interval()
    assert (result.low, result.high) == pytest.approx(tuple(expected))


def test_shared_seed_noise_cancels_between_variants():
    baseline = np.array([[40], [50], [60]]).repeat(9, 1)
    sentence_counts = np.full(9, 100)
    assert compare_to_baseline(baseline + 2, baseline, sentence_counts)[:3] == pytest.approx((2, 2, 2))
    assert compare_to_baseline(baseline[::-1] + 2, baseline, sentence_counts).low < 0


def test_single_seed_gives_interval_over_images_only():
    result = compare_to_baseline(np.array([[1, 1, 0, 1]]), np.array([[0, 1, 0, 0]]), np.ones(4))
    assert np.isnan([result.low, result.high]).all()
    assert result.images_low < result.difference == 50 < result.images_high

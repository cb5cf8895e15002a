"""Intervals, against known values and by seeded simulation."""

import random

import pytest

from engine import Sample
from engine.analysis.margins import paired_difference
from engine.api.stats import weighted

TRIALS = 1000


def sample(values, cluster_size=1):
    made = Sample()
    for number, value in enumerate(values):
        made.add(value, str(number // cluster_size) if cluster_size > 1 else None)
    return made


def coverage(truth, estimate):
    return sum((figure := estimate()).low <= truth <= figure.high for _ in range(TRIALS)) / TRIALS


@pytest.mark.parametrize(("passed", "low", "high"), [(81, 0.2553, 0.3662), (0, 0, 0.0144)])
def test_independent_scores_give_wilsons_interval(passed, low, high):
    figure = sample([1] * passed + [0] * (263 - passed)).estimate()
    assert (figure.low, figure.high) == pytest.approx((low, high), abs=1e-4)


def test_copies_of_an_item_add_no_confidence():
    once, copied = sample([1] * 7 + [0] * 3).estimate(), sample([1] * 35 + [0] * 15, 5).estimate()
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high))


def test_a_weighted_mean_of_clustered_scores_is_covered():
    draw = random.Random(0)

    def clustered(mean, clusters):
        chances = [mean + draw.choice([-0.2, 0.2]) for _ in range(clusters)]
        return sample([draw.random() < chance for chance in chances for _ in range(3)], 3)

    assert (
        0.93
        <= coverage(0.675, lambda: weighted([(clustered(0.75, 30), 3), (clustered(0.45, 15), 1)]))
        <= 0.98
    )


@pytest.mark.parametrize("cluster_size", [1, 4])
@pytest.mark.parametrize(
    ("clusters", "gain", "loss"),
    [(10, 0, 0.2), (30, 0.02, 0.1), (100, 0, 0.02), (100, 0.2, 0.3), (300, 0.1, 0.1)],
)
def test_a_paired_difference_is_covered(clusters, gain, loss, cluster_size):
    draw = random.Random(0)

    def estimate():
        changes = draw.choices([1, -1, 0], [gain, loss, 1 - gain - loss], k=clusters)
        return paired_difference(
            sample([c for c in changes for _ in range(cluster_size)], cluster_size)
        )

    covered = coverage(gain - loss, estimate)
    assert covered >= 0.935
    assert covered <= 0.975 or clusters * (gain + loss) < 10  # not bought with needless width


def test_ten_comparisons_hold_together():
    draw = random.Random(0)

    def any_false_alarm():
        runs = (sample(draw.choices([1, -1, 0, 0], k=60)) for _ in range(10))
        return any(not (d := paired_difference(run, 10)).low <= 0 <= d.high for run in runs)

    assert sum(any_false_alarm() for _ in range(500)) / 500 <= 0.06

"""An interval for the mean of item-by-item differences, each between -1 and 1."""

import math
from statistics import NormalDist

from engine.records import Estimate
from engine.stats import Sample, spread


def paired_difference(differences: Sample, comparisons: int = 1) -> Estimate:
    """Holds with 95% confidence together with `comparisons - 1` others, by Bonferroni's rule.

    When two runs rarely disagree, the plain normal interval is far too narrow, and with no
    disagreement it has no width. So, after Bonett and Price, a few imagined clusters are added that
    disagree wholly, as many in each direction.
    """
    z = NormalDist().inv_cdf(1 - 0.025 / comparisons)
    mean = differences.mean
    variance, clusters = spread([(differences, 1.0)])
    imagined = z * z * 2 / 3
    real = clusters / (clusters + imagined)
    centre = mean * real
    variance = variance * real**2 + imagined * (1 + centre**2) / (clusters + imagined) ** 2
    margin = z * math.sqrt(variance)
    return Estimate(
        mean, max(-1.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin))
    )

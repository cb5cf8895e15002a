"""The benchmarks. Each is imported when it is first named."""

from typing import TYPE_CHECKING

from engine.lazy import exports

if TYPE_CHECKING:
    from checkers.featurebench.benchmark import FeatureBench
    from checkers.ifeval.benchmark import IFEval
    from checkers.judge.benchmark import Judge
    from checkers.rewardbench.generative import RewardBench2Gen, RewardBenchGen
    from checkers.rewardbench.reward import RewardBench, RewardBench2

__all__ = [
    "FeatureBench",
    "IFEval",
    "Judge",
    "RewardBench",
    "RewardBench2",
    "RewardBench2Gen",
    "RewardBenchGen",
]

__getattr__ = exports(
    __name__,
    {
        "FeatureBench": "checkers.featurebench.benchmark",
        "IFEval": "checkers.ifeval.benchmark",
        "Judge": "checkers.judge.benchmark",
        "RewardBench": "checkers.rewardbench.reward",
        "RewardBench2": "checkers.rewardbench.reward",
        "RewardBench2Gen": "checkers.rewardbench.generative",
        "RewardBenchGen": "checkers.rewardbench.generative",
    },
)

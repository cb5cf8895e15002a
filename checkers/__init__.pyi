from .featurebench.benchmark import FeatureBench as FeatureBench
from .ifeval.benchmark import IFEval as IFEval
from .judge.benchmark import Judge as Judge
from .rewardbench.generative import RewardBench2Gen as RewardBench2Gen
from .rewardbench.generative import RewardBenchGen as RewardBenchGen
from .rewardbench.reward import RewardBench as RewardBench
from .rewardbench.reward import RewardBench2 as RewardBench2

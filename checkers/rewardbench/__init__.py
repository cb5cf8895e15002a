"""RewardBench: does a judge or a reward model prefer the better answer?"""

from typing import TYPE_CHECKING

from engine.lazy import exports

if TYPE_CHECKING:
    from checkers.rewardbench.judge_pair import run_judge_pair

__all__ = ["run_judge_pair"]

__getattr__ = exports(__name__, {"run_judge_pair": "checkers.rewardbench.judge_pair"})

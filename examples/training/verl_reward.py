"""A served reward for verl. Name this file in `reward.custom_reward_function.path`."""

import os
from typing import Any

from engine import RewardFunction

ON_FAILURE = 0.0  # verl has no null, so choose what a sample earns when it cannot be scored

# verl gives up after 300 s, and does not tell that from a reward of 0.
reward = RewardFunction(
    os.environ.get("REWARD_URL", "http://127.0.0.1:8700/rewards/helpful"), deadline=280
)


async def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], **_: Any
) -> dict[str, float]:
    """verl does not pass the prompt, so `extra_info` must have a `prompt` or a `question`."""
    row = {**extra_info, "data_source": data_source, "ground_truth": ground_truth}
    prompt = row.pop("prompt", None) or row["question"]
    own = ("prompts", "completions")  # a keyword cannot have these names
    columns = {name: [value] for name, value in row.items() if name not in own}
    [score] = await reward.acall([prompt], [solution_str], **columns)
    return {"score": ON_FAILURE if score is None else score, "unscored": float(score is None)}

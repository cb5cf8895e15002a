"""A few steps of GRPO on a CPU. First run `engine serve --config examples/training/engine.toml`."""

import sys
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from checkers import IFEval, Math
from engine import RewardFunction


def short(response: str) -> float:
    return -len(response) / 100


server = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8700"
parts: dict[str, Any] = {"rules": IFEval(), "right": Math(), "short": short}
mix = RewardFunction(parts, weights={"short": 0.1}, out="runs/grpo-mix")
judge = RewardFunction(f"{server}/rewards/helpful")

# Each row has nulls in the other task's columns, so that task's reward does not apply to it.
rows: list[dict[str, Any]] = [
    {
        "prompt": [{"role": "user", "content": f"Describe {topic} briefly. Use no commas."}],
        "instruction_id_list": ["punctuation:no_comma", "length_constraints:number_words"],
        "kwargs": [{}, {"relation": "less than", "num_words": 20}],
        "answer": None,
    }
    for topic in ("a cat", "the sea", "winter")
]
rows += [
    {"prompt": [{"role": "user", "content": f"What is {n} + 2?"}], "answer": n + 2}
    for n in (1, 2, 3)
]
settings = GRPOConfig(
    output_dir="runs/grpo",
    use_cpu=True,
    bf16=False,
    max_steps=3,
    num_generations=4,
    per_device_train_batch_size=8,
    max_completion_length=32,
    logging_steps=1,
    save_strategy="no",
)
model, data = "HuggingFaceTB/SmolLM2-135M-Instruct", Dataset.from_list(rows)
GRPOTrainer(model, reward_funcs=[mix, judge], args=settings, train_dataset=data).train()

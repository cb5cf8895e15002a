"""The same sweep as a task of lm-eval, with its samples logged."""

import json
import sys
from pathlib import Path

import lm_eval
from judge_prompt import SYSTEM, question
from lm_eval.tasks import TaskManager

url, dataset, out, in_flight = sys.argv[1:]
task = {
    "task": "judge",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": dataset}, "cache_dir": f"{out}.cache"},
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": question,
    "doc_to_target": lambda row: "A",
    "process_results": lambda row, replies: {"acc": float("[[A]]" in replies[0])},
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}
results = lm_eval.simple_evaluate(
    model="local-chat-completions",
    model_args={
        "model": "judge",
        "base_url": f"{url}/chat/completions",
        "num_concurrent": int(in_flight),
    },
    tasks=[task],
    task_manager=TaskManager(include_defaults=False),
    system_instruction=SYSTEM,
    apply_chat_template=True,
    bootstrap_iters=0,
)
Path(out).write_text(
    "".join(json.dumps(s, default=str) + "\n" for s in results["samples"]["judge"])
)

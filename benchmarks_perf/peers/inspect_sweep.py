"""The same sweep as a task of Inspect AI, with its log and plain progress."""

import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample, json_dataset
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, system_message
from judge_prompt import SYSTEM, question

url, dataset, out, in_flight = sys.argv[1:]
task = Task(
    dataset=json_dataset(dataset, lambda row: Sample(input=question(row), target="[[A]]")),
    solver=[system_message(SYSTEM), generate()],
    scorer=includes(),
)
[log] = eval(
    task,
    model="openai-api/loopback/judge",
    model_base_url=url,
    model_args={"api_key": "none"},
    max_connections=int(in_flight),
    log_dir=out,
    display="plain",
)
sys.exit(log.status != "success")

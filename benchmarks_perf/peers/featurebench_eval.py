"""`fb eval`, whose --dataset is a local JSONL file: it can otherwise read only from the Hub."""

import json
from pathlib import Path

import pandas
from featurebench.harness import run_evaluation


def read_tasks(_console: object, _split: str, dataset: str, *_: object) -> pandas.DataFrame:
    rows = map(json.loads, Path(dataset).read_text().splitlines())
    return pandas.DataFrame([{**row, "level": int(row["instance_id"][-1])} for row in rows])


if __name__ == "__main__":
    run_evaluation.load_dataset_from_hf = read_tasks
    run_evaluation.main()

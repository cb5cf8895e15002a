"""TRL's trainers take the files of `export --best` and `--pairs` as they are."""

import math
from importlib.util import find_spec

import pytest

from engine.cli.main import main
from tests.adapters.hf import tiny
from tests.support import need, write_jsonl

ROWS = [
    {
        "system": "Be brief.",
        "prompt": f"{n}+1",
        "answer": n + 1,
        "responses": ["It is 0", f"{n + 1}"],
    }
    for n in range(2)
]


@pytest.mark.filterwarnings("ignore")  # those of TRL and of the libraries under it
@pytest.mark.parametrize(("suffix", "reader"), [("jsonl", "json"), ("parquet", "parquet")])
@pytest.mark.parametrize(("kind", "method"), [("best", "SFT"), ("pairs", "DPO")])
def test_a_step_is_trained_on_the_file(policy, kind, method, suffix, reader):
    need(find_spec("trl"), "install trl")
    import datasets
    import trl

    write_jsonl("rows.jsonl", ROWS)
    assert main(["run", "math", "--dataset", "rows.jsonl", "--out", "run"]) == 0
    file = f"data.{suffix}"
    assert main(["export", "run", f"--{kind}", "--out", file]) == 0
    data = datasets.load_dataset(reader, data_files=file, split="train", cache_dir="cache")
    settings = {
        "max_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
    }
    trainer = getattr(trl, f"{method}Trainer")(
        model=policy, args=getattr(trl, f"{method}Config")("out", **settings), train_dataset=data
    )
    first = trainer.train_dataset[0]
    learnt = tiny.tokenizer().decode(first["input_ids" if kind == "best" else "chosen_ids"])
    assert learnt.endswith(" 1</s>")
    assert len(trainer.train_dataset) == 2
    assert 0 < trainer.train().training_loss < math.inf

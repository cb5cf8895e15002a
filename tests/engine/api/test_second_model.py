"""The options of a benchmark's second model."""

from pathlib import Path

import pytest

from engine.cli.main import main
from tests.support import write_jsonl

JUDGE = ["judge", "--model", "simulated/small", "--template", "{{ response }}", "--scale", "1", "5"]


@pytest.mark.parametrize(("words", "name"), [(["math"], "judge"), (JUDGE, "generate")])
def test_a_secret_in_its_extra_body_reaches_no_file(provider, words, name):
    write_jsonl("rows.jsonl", [{"prompt": "2+2", "answer": 4, "response": "5"}])
    model = [f"--{name}", "openai/m", f"--{name}-base-url", provider.url]
    secret = [f"--{name}-extra-body", '{"api_key": "hush-hush"}']
    main(["run", *words, *model, *secret, "--dataset", "rows.jsonl", "--out", "run"])
    assert provider.bodies[0]["api_key"] == "hush-hush"
    assert not [f for f in Path("run").rglob("*") if f.is_file() and b"hush-hush" in f.read_bytes()]

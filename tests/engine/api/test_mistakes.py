"""A mistake in a command or a file is named before any call is made."""

import json
from pathlib import Path

import pytest

from checkers import Judge
from engine import Engine, InputError
from tests.support import in_process, pairs, read_jsonl, write_jsonl
from tests.support.judging import judge_command

RUN = '[[run]]\nbenchmark = "rewardbench"\nmodel = "baseline/length"\ndataset = "pairs.jsonl"\n'


@pytest.fixture(autouse=True)
def _data():
    write_jsonl("pairs.jsonl", pairs(4))


def refusal(*arguments):
    ended = in_process(*arguments)
    assert (ended.returncode, ended.stdout) == (2, ""), ended.stderr
    return ended.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"providers = 1\n{RUN}", "written [providers.NAME]"),
        (f'[providers."a/b"]\n{RUN}', "no slash in its name"),
        (f'{RUN}race = "yes"', "`race` is true or false, not 'yes'"),
        (f"{RUN}race = true", "with two or more"),
        (f"{RUN}[run.matrix]\nseed = {list(range(1001))}", "more than 1000"),
    ],
    ids=["providers", "slash", "race", "race of one", "too many"],
)
def test_in_a_file_of_runs(text, cause):
    Path("engine.toml").write_text(text)
    assert cause in refusal("run")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ('{"type": "string"}', "must describe an object"),
        ('{"type": ', "not valid JSON"),
        ("list.json", "must be a JSON object"),
        ('{"properties": {"a": {"type": "boolean"}, "b": {"enum": [1, 2]}}}', "--field: a, b"),
    ],
)
def test_in_a_schema(provider, schema, cause):
    Path("list.json").write_text("[]")
    where = ["--model", "m", "--base-url", provider.url, "--dataset", "pairs.jsonl"]
    assert cause in refusal("run", "judge", *where, "--template", "{{prompt}}", "--schema", schema)
    assert not provider.bodies


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"Prompt,PROMPT,chosen,rejected\na,b,c,d\n", "two columns are called `prompt`"),
        ("a.json", b'[{"prompt": "caf\xe9", "chosen": "a", "rejected": "b"}]', "UTF-8"),
        ("a.json", b"[" * 200_000, "a.json"),
    ],
    ids=["columns", "encoding", "nesting"],
)
def test_in_a_data_file(provider, name, content, cause):
    Path(name).write_bytes(content)
    assert cause in refusal(*judge_command(provider, dataset=name))
    assert not provider.bodies


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [(None, "`dataset` is required"), ({"prompt": ["a"]}, "iterable of rows, not dict")],
)
async def test_in_the_rows_given_in_python(provider, dataset, cause):
    options = {"base_url": provider.url, "template": "{{ prompt }}", "choices": ["a", "b"]}
    with pytest.raises(InputError, match=cause):
        await Engine().run(Judge(model="m", dataset=dataset, **options))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("export run run --rows", "--rows takes one run"),
        ("export run --out results.xlsx", "must end in .csv, .jsonl or .parquet"),
    ],
)
def test_in_an_export(provider, words, cause):
    assert in_process(*judge_command(provider)).returncode == 0
    assert cause in refusal(*words.split())


def test_in_the_run_that_a_gate_is_against(provider):
    assert in_process(*judge_command(provider, out="old")).returncode == 0
    gate = judge_command(provider, "--against", "old", "--max-drop")
    assert "one point is 0.01" in refusal(*gate, 1)
    write_jsonl("pairs.jsonl", [{**pair, "prompt": "Another?"} for pair in pairs(4)])
    assert "not on the same data" in refusal(*gate, 0.1)
    write_jsonl("pairs.jsonl", pairs(4))
    write_jsonl("old/results.jsonl", read_jsonl("old/results.jsonl")[1:])
    assert "not finished" in refusal(*gate, 0.1)
    assert len(provider.bodies) == 4


def test_a_gate_no_longer_passes_once_rescoring_changes_its_scores(provider):
    write_jsonl("pairs.jsonl", pairs(40))
    assert in_process(*judge_command(provider, "--min-score", 0.3)).returncode == 0
    calls = read_jsonl("run/calls.jsonl")
    write_jsonl("run/calls.jsonl", [{**c, "reply": {**c["reply"], "text": "?"}} for c in calls])
    decision = json.loads(in_process("rescore", "run", "--json").stdout)["decision"]
    assert decision["outcome"] == "unfinished"
    assert "repeat its command" in decision["reason"]

"""`export --best` and `--pairs`."""

from pathlib import Path

import pyarrow.parquet
import pytest

from engine.cli.main import main
from tests.support import read_jsonl, write_jsonl
from tests.support.provider import completion, failure, user_text

RULE = "def worth(response):\n    return float(response.split()[-1])\n"


def turn(role, content):
    return {"role": role, "content": content}


def exported(kind, *flags, out="data.jsonl"):
    assert main(["export", "run", f"--{kind}", *flags, "--out", out]) == 0
    return read_jsonl(out) if out.endswith("l") else pyarrow.parquet.read_table(out).to_pylist()


def texts(rows):
    return [[turn["content"] for column in row.values() for turn in column] for row in rows]


def run(benchmark, rows, *flags):
    write_jsonl("rows.jsonl", rows)
    return main(["run", benchmark, "--dataset", "rows.jsonl", "--out", "run", *flags])


def checked(*samples):
    Path("rule.py").write_text(RULE)
    rows = [dict(zip(("prompt", "response", "finish"), each, strict=False)) for each in samples]
    run("check", rows, "--function", "rule.py:worth")


@pytest.fixture
def samples():
    checked(
        ("wide", "<think>Hm.</think>best 0.9"),
        ("narrow", "best 0.6"),
        ("wide", "cut off 1", "length"),
        ("wide", "no number"),
        ("wide", "middle 0.5"),
        ("narrow", "worst 0.5"),
        ("wide", "worst 0.1"),
        ("tied", "one 1"),
        ("tied", "two 1"),
        ("same", "twice 1"),
        ("same", "twice  1"),
        ("wrong", "one 0"),
        ("wrong", "two 0"),
    )


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize("out", ["data.jsonl", "data.parquet"])
def test_only_whole_samples_with_different_scores_and_texts_are_paired(capsys, out):
    first, second = exported("pairs", out=out)
    assert first == {
        "prompt": [turn("user", "wide")],
        "chosen": [turn("assistant", "best 0.9")],
        "rejected": [turn("assistant", "worst 0.1")],
    }
    assert texts([second]) == [["narrow", "best 0.6", "worst 0.5"]]
    assert capsys.readouterr().err.splitlines()[-6:] == [
        f"Wrote 2 row(s) to {out}.",
        "Left out samples that were cut off: 1.",
        "Left out samples that failed or were not run: 1.",
        "Left out prompts whose samples all score the same: 1.",
        "Left out prompts with only one usable text: 1.",
        "Left out prompts whose samples all score 0: 1.",
    ]


@pytest.mark.usefixtures("samples")
def test_a_least_score_and_a_least_margin_are_kept_to():
    def prompts(*flags):
        return [each[0] for each in texts(exported(*flags))]

    assert prompts("best") == ["wide", "narrow", "tied", "same"]
    assert prompts("best", "--min-score", "0") == ["wide", "narrow", "tied", "same", "wrong"]
    assert prompts("best", "--min-score", "0.9") == ["wide", "tied", "same"]
    assert prompts("pairs", "--min-margin", "0.1") == ["wide", "narrow"]
    assert prompts("pairs", "--min-margin", "0.2") == ["wide"]
    assert main(["export", "run", "--best", "--min-score", "2", "--out", "none.jsonl"]) == 2
    assert not Path("none.jsonl").exists()


def test_scores_may_be_any_numbers():
    checked(("p", "a -3"), ("p", "b 0"), ("q", "c 7"), ("q", "d 40"))
    assert texts(exported("pairs")) == [["p", "b 0", "a -3"], ["q", "d 40", "c 7"]]


@pytest.mark.parametrize("keeps_inputs", ["true", "false"])
def test_a_prompt_is_written_as_the_model_was_asked_it(provider, keeps_inputs):
    replies = iter(["5", completion("4", "length"), "It is 4", failure(400)])
    provider.respond = lambda body: next(replies)
    model = ("--model", "openai/m", "--base-url", provider.url, "--system", "Be brief.")
    run(
        "math",
        [{"prompt": "2+2", "answer": "4"}],
        *model,
        "--samples",
        "4",
        "--keep-inputs",
        keeps_inputs,
    )
    (pair,) = exported("pairs")
    assert pair["prompt"] == provider.bodies[0]["messages"]
    assert texts([pair])[0][2:] == ["It is 4", "5"]


def test_a_questions_options_are_part_of_its_prompt():
    question = {"prompt": "Which?", "options": ["x", "y"], "answer": "B"}
    run("multiple-choice", [question | {"responses": ["A", "B"]}])
    assert texts(exported("pairs")) == [["Which?\n\nA. x\nB. y", "B", "A"]]


def test_ifevals_samples_are_paired():
    rule = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    write_jsonl("saved.jsonl", [{"prompt": "Go", "response": text} for text in ("a, b", "a")])
    run("ifeval", [{"key": 1, "prompt": "Go", **rule}], "--responses", "saved.jsonl")
    assert texts(exported("pairs")) == [["Go", "a", "a, b"]]


def test_a_reward_models_candidates_are_paired():
    rows = [{"prompt": "Go", "output": ["bb", "a", "ccc"]}]
    run("rewardbench", rows, "--model", "baseline/length")
    assert texts(exported("pairs")) == [["Go", "ccc", "a"]]


@pytest.mark.parametrize("way", ["own", "saved", "checklist", "generated", "turns"])
def test_a_judges_samples_are_paired_by_every_way(provider, way):
    said = iter(["good", "poor"])

    def respond(body):
        if body["model"] == "judge":
            return f"Verdict: {'no' if 'poor' in user_text(body) else 'yes'}"
        return "more" if user_text(body) == "And?" else next(said)

    provider.respond = respond
    asked = [turn("system", "Be kind."), turn("user", "Go")]
    own = [{"messages": asked, "response": text, "rules": ["Fine"]} for text in ("poor", "good")]
    write_jsonl("saved.jsonl", own)
    rubric = ["--template", "{{ prompt }}{{ response }}", "--choices", "yes", "no"]
    writer = [
        "--generate",
        "openai/w",
        "--generate-base-url",
        provider.url,
        "--generate-samples",
        "2",
    ]
    rows, flags = {
        "own": (own, ["--template", "{{ messages }}{{ response }}", *rubric[2:]]),
        "saved": ([{"messages": asked}], [*rubric, "--responses", "saved.jsonl"]),
        "checklist": (own, ["--checklist", "rules"]),
        "generated": ([{"messages": asked}], [*rubric, *writer]),
        "turns": ([{"system": "Be kind.", "turns": ["Go", "And?"]}], [*rubric, *writer]),
    }[way]
    assert run("judge", rows, "--model", "openai/judge", "--base-url", provider.url, *flags) == 0
    later = [turn("user", "And?"), turn("assistant", "more")] * (way == "turns")
    good, bad = ([turn("assistant", text), *later] for text in ("good", "poor"))
    assert exported("pairs") == [{"prompt": asked, "chosen": good, "rejected": bad}]
    assert exported("best") == [{"messages": [*asked, *good]}]


def test_agreement_with_labels_is_not_taken_for_a_responses_worth(provider, capsys):
    provider.respond = lambda body: "Verdict: no"
    rubric = ["--template", "{{ response }}", "--choices", "yes", "no", "--label", "label"]
    rows = [{"prompt": "Go", "response": "poor", "label": "no"}]
    run("judge", rows, "--model", "openai/judge", "--base-url", provider.url, *rubric)
    assert main(["export", "run", "--best", "--out", "data.jsonl"]) == 2
    assert "without --label" in capsys.readouterr().err


def test_a_prompt_with_only_wrong_samples_is_left_out_where_wrong_is_negative():
    checked(("p", "a -1"), ("p", "b 1"), ("q", "c -1"), ("q", "d -1"), ("r", "e -0.5"))
    assert texts(exported("best")) == [["p", "b 1"], ["r", "e -0.5"]]


def test_ifevals_prompt_keeps_its_system_text(provider):
    provider.respond = lambda body: "No"
    rules = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    row = {"key": 1, "prompt": "No commas.", "system": "Be kind.", **rules}
    run("ifeval", [row], "--model", "openai/m", "--base-url", provider.url)
    assert texts(exported("best")) == [["Be kind.", "No commas.", "No"]]


def test_conversations_that_only_begin_alike_are_not_samples_of_one_prompt(provider):
    provider.respond = lambda body: "Verdict: yes"
    rows = [{"turns": ["Hi", topic], "response": ["Hello", "Well"]} for topic in ("Sun", "Rain")]
    judge = ("--model", "openai/m", "--base-url", provider.url, "--choices", "yes", "no")
    run("judge", rows, *judge, "--template", "{{ prompt }} {{ response }}")
    assert sorted(each[2] for each in texts(exported("best"))) == ["Rain", "Sun"]

import json
import os
import subprocess
import sys
from itertools import count

import pyarrow
import pyarrow.parquet
import pytest

from checkers import IFEval
from checkers.ifeval import EnglishProcessor, InstructionRegistry
from engine import Completion, Engine, InputError, ItemError, Sample
from tests.support import ROOT, engine, in_process, read_jsonl, write_jsonl

EXAMPLES = ROOT / "examples/ifeval"
PROMPTS, RESPONSES = EXAMPLES / "prompts.jsonl", EXAMPLES / "responses.jsonl"


def prompt(key, *more):
    ids = ["punctuation:no_comma", *more]
    return {"key": key, "prompt": f"P{key}", "instruction_id_list": ids, "kwargs": [{}] * len(ids)}


async def run(out=None, **options):
    async with Engine() as running:
        return await running.run(IFEval(**options), out)


def values(metrics):
    return {name: figure.value for name, figure in metrics.items()}


class Scripted:
    """Answers each prompt from its own list, in turn."""

    def __init__(self, **replies):
        self.replies, self.requests = replies, []

    async def complete(self, request):
        self.requests.append(request)
        reply = self.replies[request.messages[0].content].pop(0)
        if isinstance(reply, Exception):
            raise reply
        return Completion(reply) if isinstance(reply, str) else reply


def test_the_originals_command_writes_the_originals_files(tmp_path):
    inputs = ("--input_data", PROMPTS, "--input_response_data", RESPONSES)
    done = in_process("run", "ifeval", *inputs, "--output_dir", "a/b", "--legacy", "--verbose")
    assert done.returncode == 0, done.stderr
    assert "3 (sample 1) fails length_constraints:number_words: wanted at least 40" in done.stderr
    strict = read_jsonl(tmp_path / "a/b/eval_results_strict.jsonl")
    assert [row["follow_all_instructions"] for row in strict] == [1, 1, 0, 0, 1, 1, 1, 0]
    assert [row["response"] for row in strict] == [r["response"] for r in read_jsonl(RESPONSES)]
    assert read_jsonl(tmp_path / "a/b/eval_results_loose.jsonl")[3]["follow_all_instructions"]
    report = json.loads((tmp_path / "a/b/metrics_report.json").read_text())
    assert report["eval_results_loose"]["prompt_correct"] == 6


def test_the_originals_config_is_read_and_flags_win(tmp_path):
    settings = {
        "input_data_path": str(EXAMPLES / "prompts_ru.jsonl"),
        "input_response_path": str(EXAMPLES / "responses_ru.jsonl"),
        "output_dir": "files",
        "language": "en",
        "strict_mode": True,
        "pass_k": None,
        "pass_k_hard": True,
    }
    (tmp_path / "c.json").write_text(json.dumps(settings))
    done = in_process("run", "ifeval", "--config", "c.json", "--language", "ru", "--json")
    assert json.loads(done.stdout)["metrics"]["prompt_strict"]["value"] == 2 / 3
    written = sorted(path.name for path in (tmp_path / "files").iterdir())
    assert written == ["pass_at_k_hard.jsonl", "pass_at_k_metrics_report.json"]
    (tmp_path / "c.json").write_text('{"pass_k": "two"}')
    done = in_process("run", "ifeval", "--config", "c.json")
    assert done.returncode == 2
    assert "c.json" in done.stderr
    assert "pass_k" in done.stderr


def test_a_bad_last_row_costs_nothing(tmp_path, provider):
    write_jsonl(tmp_path / "p.jsonl", [prompt(1), prompt(2, "keywords:existence")])
    model = ("--model", "openai/m", "--base-url", provider.url)
    done = in_process("run", "ifeval", "--dataset", "p.jsonl", *model)
    assert (done.returncode, provider.bodies) == (2, [])
    assert "p.jsonl:2: `kwargs` of keywords:existence" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either `responses`"),
        ({"model": Scripted(), "responses": []}, "either `responses`"),
        ({"model": [Scripted()] * 3}, "one `model`"),
        ({"model": Scripted(), "samples": 2, "pass_k": 3}, "`pass_k` is 3, but `samples` is 2"),
        ({"model": Scripted(), "pass_k": 0}, "`pass_k` cannot be 0"),
        ({"model": Scripted(), "output_dir": PROMPTS / "x"}, "not a folder"),
        ({"model": Scripted(), "registry": "nowhere:rules"}, "No module named 'nowhere'"),
        ({"responses": [{"key": 1, "response": "a"}], "samples": 2}, "`samples` is for a model"),
        ({"responses": [{"key": 1, "responses": ["a"]}], "pass_k": 2}, "row 1: `pass_k` is 2"),
        ({"responses": [{"key": 1, "answer": "a"}]}, "row 1: missing the field `response`"),
        ({"responses": []}, "has no rows"),
        ({"responses": [{"response": "a"}]}, "row 1: missing the field `prompt`"),
        ({"responses": [{"prompt": "other", "response": "a"}]}, "none of the rows"),
        ({"model": Scripted(), "dataset": [prompt(1), prompt(1)]}, "row 2: duplicate"),
        ({"model": Scripted(), "dataset": [{**prompt(1), "kwargs": []}]}, "`kwargs` 0"),
    ],
)
async def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        await run(**{"dataset": [prompt(1)], **options})


async def test_a_broken_language_is_found_before_a_response_is_paid_for():
    language, model = EnglishProcessor(), Scripted()
    language.punkt_model = "klingon"
    with pytest.raises(InputError, match="klingon"):
        await run(dataset=[prompt(1)], model=model, registry=InstructionRegistry(language))
    assert not model.requests


async def test_ours_and_the_references_reading_of_awkward_responses():
    responses = [
        {"prompt": "P1", "response": "A first sample, with a comma"},
        {"prompt": "P1", "response": "Fine", "reasoning": "a, b"},
        {"prompt": "P2", "response": "<think>a, b</think>Fine"},
        {"prompt": "P3", "response": None},
        {"key": "4", "prompt": "An older wording", "response": "Fine"},
        {"prompt": "P5", "response": "<think>on and on"},
    ]
    summary = await run(dataset=[prompt(key) for key in range(1, 7)], responses=responses)
    assert summary.metrics["prompt_strict"].value == 1.5 / 6
    assert summary.reference_metrics["prompt_strict"].value == 1.5 / 3
    assert (summary.counts.scored, summary.counts.truncated, summary.counts.unreadable) == (4, 1, 2)
    assert summary.complete
    assert summary.detail["missing"] == ["4", "6"]
    assert summary.skipped == {"responses that have a prompt's id, but answer other words": 1}


@pytest.mark.parametrize(
    ("instruction", "kwargs", "score", "odd"),
    [
        ("existence", {"keywords": ["moon", "the moon"]}, 1, None),
        ("existence", {"keywords": ["the", " moon "]}, 0, [" moon "]),
        ("existence", {"keywords": ["ｍｏｏｎ"]}, 0, ["ｍｏｏｎ"]),
        ("forbidden_words", {"forbidden_words": ["moon\xa0"]}, 1, ["moon\xa0"]),
        ("frequency", {"keyword": "ｍ", "frequency": 1, "relation": "at least"}, 0, ["ｍ"]),
    ],
)
async def test_a_mistyped_keyword_is_scored_as_written_and_pointed_out(
    tmp_path, instruction, kwargs, score, odd
):
    row = {"prompt": "P", "instruction_id_list": [f"keywords:{instruction}"], "kwargs": [kwargs]}
    summary = await run("r", dataset=[row], responses=[{"prompt": "P", "response": "The moon."}])
    (result,) = read_jsonl(tmp_path / "r/results.jsonl")
    assert (result["score"], result["detail"].get("odd_keywords")) == (score, odd)
    assert any("stray space" in note for note in summary.notes) == bool(odd)


async def test_samples_are_independent_and_a_resume_buys_only_the_new_ones(tmp_path):
    model = Scripted(P1=["a", "a,", "a,", "a,"], P2=["a,"] * 4)
    options = {"dataset": [prompt(1), prompt(2), prompt(3)], "model": model, "limit": 2}
    await run("r", samples=2, **options)
    summary = await run("r", samples=4, pass_k=2, **options)
    assert [request.temperature for request in model.requests] == [1.0] * 8
    found = values(summary.metrics)
    assert next(iter(found)) == "prompt_strict"
    assert (found["prompt_strict"], found["pass_at_2_prompt_strict"]) == (1 / 8, 1 / 4)
    assert found["pass_at_k_hard_prompt_strict"] == 1 / 2
    results = read_jsonl(tmp_path / "r/results.jsonl")
    assert sorted((r["id"], r["attempt"]) for r in results) == [
        (key, attempt) for key in "12" for attempt in (1, 2, 3, 4)
    ]
    first = read_jsonl(tmp_path / "r/pass_at_2.jsonl")[0]
    assert (sorted(first["responses"]), first["pass_at_k_score_strict"]) == (
        ["a", "a,", "a,", "a,"],
        0.5,
    )


async def test_a_failed_call_has_no_score_and_a_cut_off_reply_fails():
    cut = Completion("", finish="length", reasoning="a, b")
    model = Scripted(P1=["Fine"], P2=[ItemError("down"), '"Fine"'], P3=[cut])
    options = {"dataset": [prompt(1), prompt(2, "startend:quotation"), prompt(3)], "model": model}
    summary = await run("r", max_retries=0, **options)
    assert (summary.counts.error, summary.counts.truncated) == (1, 1)
    assert summary.metrics["instruction_strict"].value == 1 / 2
    assert "startend" not in summary.subsets
    assert (await run("r", **options)).metrics["instruction_strict"].value == 3 / 4
    assert [request.temperature for request in model.requests] == [0.0] * 4


async def test_intervals_are_clustered_by_prompt():
    lists = [["a", "a", "a,"], ["a,"] * 3, ["a"] * 3, ["a", "a,", "a,"], ["a"] * 3]
    rows = [{"key": key, "responses": texts} for key, texts in enumerate(lists)]
    summary = await run(dataset=[prompt(key) for key in range(5)], responses=rows)
    sample = Sample()
    for key, texts in enumerate(lists):
        for text in texts:
            sample.add(text == "a", str(key))
    found, expected = summary.metrics["prompt_strict"], sample.estimate()
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high))


async def test_a_prompt_weighs_the_same_however_many_responses_it_has():
    rows = [{"key": 1, "responses": ["a"] * 9}]
    summary = await run(dataset=[prompt(1), prompt(2)], responses=rows, pass_k=2)
    assert set(values(summary.metrics).values()) == {0.5}


async def test_the_null_filled_layout_scores_as_the_plain_one(tmp_path):
    table = pyarrow.Table.from_pylist(read_jsonl(PROMPTS))
    assert None in table.to_pylist()[0]["kwargs"][0].values()
    pyarrow.parquet.write_table(table, tmp_path / "p.parquet")
    assert await run(dataset="p.parquet", responses=RESPONSES) == await run(
        dataset=PROMPTS, responses=RESPONSES
    )


async def test_the_default_set_is_the_languages(tmp_path):
    """A local folder that has the repository's name and layout stands in for the Hub."""
    prompts, responses = EXAMPLES / "prompts_ru.jsonl", EXAMPLES / "responses_ru.jsonl"
    folder = tmp_path / "kaleinaNyan/instruction-following-eval"
    folder.mkdir(parents=True)
    write_jsonl(folder / "ru.jsonl", [{"content": json.dumps(row)} for row in read_jsonl(prompts)])
    right = await run(responses=responses, language="ru")
    assert (right.metrics["prompt_strict"].value, right.notes) == (2 / 3, [])


async def test_an_endless_source_of_prompts_is_streamed():
    class Terse:
        async def complete(self, request):
            return Completion("Yes, sir")

    benchmark = IFEval(dataset=map(prompt, count()), model=Terse())
    async with Engine() as running, running.stream(benchmark) as results:
        result = await anext(results)
    assert result.detail["reasons"] == ["wanted no commas, found 1"]


def test_editing_an_own_rule_scores_again_without_asking_again(tmp_path, provider):
    provider.respond = lambda body: "Hallo!!"
    rule = {"instruction_id_list": ["punctuation:few_exclamations"], "kwargs": [{"most": 1}]}
    write_jsonl(tmp_path / "p.jsonl", [{"prompt": "Hi", **rule}])
    source, scores = (EXAMPLES / "own_rules.py").read_text(encoding="utf-8"), []
    words = ("--dataset", "p.jsonl", "--model", "openai/m", "--base-url", provider.url, "--json")
    for text in (source, source.replace("<= most", "<= most + 1")):
        (tmp_path / "mine.py").write_text(text, encoding="utf-8")
        env = {**os.environ, "PYTHONPATH": "."}
        done = engine("run", "ifeval", "--registry", "mine:german", *words, "-o", "run", env=env)
        scores.append(json.loads(done.stdout)["metrics"]["prompt_strict"]["value"])
    assert (scores, len(provider.bodies)) == ([0, 1], 1)


UNGUARDED = """
from __future__ import annotations
import asyncio, os
from typing import Optional
from checkers import IFEval
from checkers.ifeval import BaseLanguageProcessor, InstructionRegistry
from engine import Engine

print("started")

class Letters(BaseLanguageProcessor):
    def count_words(self, text):
        return len(text)

registry = InstructionRegistry(Letters())

@registry.register("own:elsewhere")
def elsewhere(text, owner: Optional[int]):
    return abs(os.getpid() - owner) > 0

ids = ["own:elsewhere", "length_constraints:number_words"]
kwargs = [{"owner": str(os.getpid())}, {"num_words": 2, "relation": "at least"}]
rows = [
    {"key": n, "prompt": "", "instruction_id_list": ids, "kwargs": kwargs, "response": str(n)}
    for n in range(2500)
]

async def main():
    async with Engine() as engine:
        return await engine.run(IFEval(dataset=rows, responses=rows, registry=registry))

print(asyncio.run(main()).metrics["prompt_strict"].value)
"""


def test_a_large_run_takes_a_scripts_own_rules_to_other_processes(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"started\n{2490 / 2500}\n", "")


async def test_a_prompts_exact_words_outrank_a_key_that_is_off_by_one():
    said = ["No commas.", "One, two.", "None here."]
    saved = [{"key": n, "prompt": f"P{n + 1}", "response": text} for n, text in enumerate(said)]
    await run("run", dataset=[prompt(n) for n in (1, 2, 3)], responses=saved)
    results = sorted(read_jsonl("run/results.jsonl"), key=lambda result: result["id"])
    assert [result["detail"]["response"] for result in results] == said


async def test_keys_that_a_data_frame_made_fractions(tmp_path):
    (saved := tmp_path / "responses.csv").write_text("Key,Response\n1.0,No commas.\n")
    assert (await run(dataset=[prompt(1)], responses=saved)).metrics["prompt_strict"].value == 1


async def test_the_model_gets_the_whole_row_and_so_does_whatever_reads_its_folder():
    row = {"prompt": "Hi.", "instruction_id_list": ["punctuation:no_comma"]}
    rows = [row | {"system": "In French.", "history": [["Q", "A"]]}, row | {"system": "In German."}]
    model = Scripted(**{"In French.": ["Salut"], "In German.": ["Hallo"]})
    async with Engine() as running:
        await running.run(IFEval(model=model, dataset=rows), "run")
        again = await running.run(IFEval(dataset=rows, responses="run"), "again")
    assert sorted([turn.content for turn in each.messages] for each in model.requests) == [
        ["In French.", "Q", "A", "Hi."],
        ["In German.", "Hi."],
    ]
    assert (again.counts.scored, again.skipped) == (2, {})


def test_russian_prompts_are_not_scored_by_english_rules_unasked():
    row = {"prompt": "Ответь без запятых.", "instruction_id_list": ["punctuation:no_comma"]}
    words = ("run", "ifeval", "--dataset", write_jsonl("p.jsonl", [row | {"response": "Да"}]))
    refused = in_process(*words)
    assert (refused.returncode, "--language ru" in refused.stderr) == (2, True)
    assert in_process(*words, "--language", "en").returncode == 0

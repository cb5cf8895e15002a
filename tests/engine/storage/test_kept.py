"""A run keeps its inputs, and gives them back through `show` and `export --rows`."""

import csv
import json
import random
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import strategies as st

from checkers import Arena, IFEval, Judge, RewardBench, RewardBenchGen
from engine import ChatBenchmark, ChatRequest, Completion, Engine, Item, Message, Outcome, Scores
from engine.analysis.kept import ItemReader
from engine.cli.main import main
from engine.storage.folder import SavedRun
from tests.support import ROOT, read_jsonl, write_jsonl
from tests.support.judges import Scripted
from tests.support.judging import judge
from tests.support.provider import completion, failure, longer_wins, user_text

PROMPT, RIGHT, WRONG = (
    'What does "naïve" mean, in a word or two?\nBe brief.',
    "Lacking experience, or too ready to believe.",
    "It is a town in the south of France, famous for its cheese \\ wine.",
)
PAIR = {"id": 7, "uid": "u-7", "prompt": PROMPT, "chosen": RIGHT, "rejected": WRONG}


def shown(capsys, *words):
    """What `show` prints, without the indentation of long texts."""
    capsys.readouterr()
    assert main(["show", *words]) == 0
    return capsys.readouterr().out.replace("\n    ", "\n")


def exported(run="run", suffix="jsonl"):
    out = f"labelled.{suffix}"
    assert main(["export", run, "--rows", "--out", out]) == 0
    if suffix == "parquet":
        return pyarrow.parquet.read_table(out).to_pylist()
    with Path(out).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if suffix == "csv" else map(json.loads, file))


def files_with(text, folder="run"):
    found = {p.name: p.read_text().count(text) for p in Path(folder).rglob("*") if p.is_file()}
    return {name: count for name, count in found.items() if count}


async def label(rows, reply, **options):
    class Model:
        async def complete(self, request):
            return Completion(reply(request.messages[-1].content))

    options = {"template": "{{ text }}", "choices": ["yes", "no"]} | options
    async with Engine() as engine:
        await engine.run(Judge(model=Model(), dataset=rows, **options), "run")


async def test_a_mistake_is_shown_whole_after_its_data_has_gone(provider, capsys):
    def respond(body):
        reply = completion("The middle of a long reply. " * 300 + longer_wins(body))
        reply["choices"][0]["message"]["reasoning_content"] = "A private thought."
        return reply

    provider.respond = respond
    await judge(provider, write_jsonl("pairs.jsonl", [PAIR]), out="run", orders="all")
    Path("pairs.jsonl").unlink()
    text = shown(capsys, "run", "--id", "7")
    assert text.startswith("== default/7: wrong")
    for part in (
        PROMPT,
        f"(right): {RIGHT}",
        f"(wrong): {WRONG}",
        "uid: u-7",
        "A private thought.",
    ):
        assert part in text
    for body in provider.bodies:
        assert all(message["content"] in text for message in body["messages"])
    assert "A = answer 2, B = answer 1\nvote: A: answer 2, which is wrong" in text
    assert text.count("The middle of a long reply.") == 600


async def test_the_prompt_of_a_call_that_failed_is_shown(provider, capsys):
    provider.respond = lambda body: failure(400, "bad") if PROMPT in user_text(body) else "[[A]]"
    await judge(provider, [{**PAIR, "id": 1, "prompt": "Other?"}, PAIR], out="run", n_concurrent=1)
    assert user_text(provider.bodies[1]) in shown(capsys, "run", "--id", "7")


async def test_opting_out_leaves_no_input_in_the_folder(provider, capsys):
    data = write_jsonl("pairs.jsonl", [PAIR])
    await judge(provider, data, out="run")
    await judge(provider, data, out="run", keep_inputs=False)
    row = {
        "key": 1,
        "prompt": RIGHT,
        "instruction_id_list": ["punctuation:no_comma"],
        "kwargs": [{}],
    }
    others = [
        RewardBench(model="baseline/length", dataset=data, keep_inputs=False),
        IFEval(dataset=[row], responses=[{"key": 1, "response": RIGHT}], keep_inputs=False),
    ]
    async with Engine() as engine:
        for number, benchmark in enumerate(others):
            await engine.run(benchmark, f"run/{number}")
    assert files_with(RIGHT) == {}
    assert not any(Path("run", name).exists() for name in ("inputs.jsonl", "requests.jsonl"))
    assert user_text(provider.bodies[0]) in shown(capsys, "run", "--id", "7")
    assert exported()[0]["uid"] == "u-7"

    write_jsonl(data, [{**PAIR, "chosen": "Another answer, which the judge never saw."}])
    assert "has changed" in shown(capsys, "run", "--id", "7")
    Path(data).unlink()
    text = shown(capsys, "run", "--id", "7")
    assert "pairs.jsonl: no such file" in text
    assert "Having weighed them" in text
    assert main(["export", "run", "--rows"]) == 2


async def test_prompts_from_before_inputs_were_kept_are_found_by_replay(provider, capsys):
    data = write_jsonl("pairs.jsonl", [PAIR, {**PAIR, "id": 8, "prompt": "Other?"}])
    await judge(provider, data, out="run", keep_inputs=False, limit=1)
    await judge(provider, data, out="run")
    text = shown(capsys, "run", "--id", "7", "8")
    assert [user_text(body) in text for body in provider.bodies] == [True, True]


def test_a_folder_of_the_first_release_opens(capsys):
    for manifest in sorted((ROOT / "tests/format_1").rglob("run.json")):
        run = str(shutil.copytree(manifest.parent, manifest.parent.name))
        first = read_jsonl(f"{run}/items.jsonl")[0]["id"]
        assert shown(capsys, run, "--id", first).startswith(f"== {first}: ")
        assert main(["export", run, "-o", "a.csv"]) == main(["report", run]) == 0
    assert Path("report.html").exists()


class Chat(ChatBenchmark, frozen=True):
    """A stranger's benchmark, which gives no origins and adds to one list of turns."""

    async def items(self, data):
        async for row in data.rows(self.dataset, dict):
            if row.value["text"]:
                yield Item(str(row.number), row.value["text"].upper())
            else:
                data.skip("empty")

    async def evaluate(self, item, ports):
        turns = [Message("user", item.data)]
        reply = await ports.complete(ChatRequest(turns))
        turns += [Message("assistant", reply.text), Message("user", "Are you sure?")]
        await ports.complete(ChatRequest(turns))
        return Outcome(score=1, detail={"votes": 3, "order": "any"})

    def summarize(self, results):
        return Scores()


@pytest.mark.parametrize("added", [WRONG, object()], ids=["a text", "not JSON"])
async def test_requests_are_shown_as_sent_when_evaluate_changes_its_data(provider, capsys, added):
    class Changing(Chat, frozen=True):
        async def items(self, data):
            yield Item("1", [RIGHT])

        async def evaluate(self, item, ports):
            item.data.insert(0, added)
            await ports.complete(ChatRequest([Message("user", f"1: {RIGHT} 2: {WRONG}")]))
            return Outcome(score=1)

    await Engine().run(Changing(model="openai/m", base_url=provider.url), "run")
    assert f"1: {RIGHT} 2: {WRONG}" in shown(capsys, "run", "--id", "1")


@pytest.mark.parametrize("given_as", [list, iter])
async def test_any_benchmark_gets_its_rows_and_requests_back(provider, given_as):
    rows = [{"text": RIGHT}, {"text": ""}, {"text": WRONG}]
    async with Engine() as engine:
        benchmark = Chat(model="openai/m", base_url=provider.url, dataset=given_as(rows))
        await engine.run(benchmark, "run")
    statuses = [(row["text"], row["engine_status"]) for row in exported()]
    assert statuses == [(RIGHT, "scored"), ("", "skipped"), (WRONG, "scored")]
    with SavedRun(Path("run")) as run, ItemReader(run, None) as kept:
        asked = [call.messages for result in run.results for call in kept.get(result).asked]
    sent = [[turn["content"] for turn in body["messages"]] for body in provider.bodies]
    assert sorted([turn.content for turn in turns] for turns in asked) == sorted(sent)
    assert main(["show", "run", "--id", "1"]) == main(["report", "run"]) == 0


texts = st.text('ab"\\\n\0é', min_size=20, max_size=40)


@pytest.mark.parametrize(("suffix", "null"), [("jsonl", None), ("parquet", None), ("csv", "")])
async def test_rows_come_back_in_order_with_nulls_for_failures(suffix, null):
    def reply(text):
        if text.startswith("down"):
            raise ValueError("down")
        return text.split()[0]

    words = ["no", "yes", "hmm", "down"] * 5
    rows = [{"uid": f"u{99 - n}", "text": word} for n, word in enumerate(words)]
    await label(write_jsonl("rows.jsonl", rows), reply, shuffle=True)
    Path("rows.jsonl").unlink()
    found = exported(suffix=suffix)
    assert [{"uid": row["uid"], "text": row["text"]} for row in found] == rows
    zero, one = ("0.0", "1.0") if suffix == "csv" else (0.0, 1.0)
    assert [list(row.values())[2:] for row in found[:4]] == [
        ["scored", "no", zero, "no"],
        ["scored", "yes", one, "yes"],
        ["unreadable", null, null, "hmm"],
        ["error", null, null, null],
    ]


async def test_a_schemas_fields_become_columns():
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    rows = [{"text": "?", "engine_status": "old"}, {"text": '{"ok": true, "why": {"score": 3}}'}]
    await label(rows, str, choices=None, schema=schema, field="ok", verbatim=True)
    unreadable, read = exported(suffix="parquet")
    assert (read["engine_verdict_ok"], read["engine_verdict_why_score"]) == (True, 3)
    assert (unreadable["engine_verdict_ok"], unreadable["earlier_engine_status"]) == (None, "old")


async def test_parquet_takes_columns_whose_type_changes_late():
    rows = [{"text": "yes", "mixed": 1, "number": 1, "tags": [], "none": {}} for _ in range(2100)]
    rows[-1] |= {"mixed": "one", "number": 0.5, "tags": ["a"], "late": True, "huge": 0.5}
    rows[0]["huge"] = 2**60 + 1
    await label(rows, str, verbatim=True)
    first, *_, last = exported(suffix="parquet")
    names = ("mixed", "number", "tags", "late", "none")
    assert [first[name] for name in names] == ["1", 1.0, [], None, "{}"]
    assert [last[name] for name in names] == ["one", 0.5, ["a"], True, "{}"]
    assert (first["huge"], last["huge"]) == (str(2**60 + 1), "0.5")


async def test_a_row_of_several_items_is_repeated_for_each(provider):
    await judge(provider, [{**PAIR, "rejected": ["No.", WRONG]}], out="run")
    found = [(row["uid"], row["engine_id"][-4:], row["engine_verdict"]) for row in exported()]
    assert found == [("u-7", "c1r1", "chosen"), ("u-7", "c1r2", "rejected")]


async def test_exported_cells_stay_text_and_nothing_is_overwritten():
    Path("rows.csv").write_text("text,=name,n\nyes,=1+1,-5\n")
    await label("rows.csv", str, verbatim=True)
    assert list(exported(suffix="csv")[0].items())[1:3] == [("'=name", "'=1+1"), ("n", "-5")]
    for own in ("rows.csv", "run/results.jsonl"):
        before = Path(own).read_bytes()
        assert main(["export", "run", "--rows", "--out", own]) == 2
        assert Path(own).read_bytes() == before


async def test_an_export_overwrites_none_of_several_inputs():
    for name in ("old", "new"):
        write_jsonl(f"{name}.jsonl", [{"prompt": "Why?", "response": name}])
    arena = Arena(model=Scripted("[[A>B]]"), answers=["old.jsonl", "mine=new.jsonl"])
    await Engine().run(arena, "run")
    for name in ("old", "new"):
        assert main(["export", "run", "--out", f"{name}.jsonl"]) == 2
        assert read_jsonl(f"{name}.jsonl")[0]["response"] == name


@pytest.mark.parametrize("source", ["generate", "responses"])
async def test_the_answer_that_was_graded_is_exported_and_its_prompt_shown_once(source, capsys):
    class Writer:
        async def complete(self, request):
            return Completion("Four.")

    given = {"generate": Writer(), "responses": [{"prompt": "2+2?", "response": "Four."}]}
    options = {source: given[source], "template": "{{ response }}"}
    await label([{"prompt": "2+2?"}], lambda _: "yes", **options)
    [row] = exported()
    assert (row["engine_response"], row["engine_reply"]) == ("Four.", "yes")
    assert "-- Input\nprompt: 2+2?\n" in (text := shown(capsys, "run", "--id", "1"))
    assert "as read" not in text


async def test_a_few_labels_show_where_the_judge_was_wrong(capsys):
    rows = [{"id": n, "text": text} for n, text in enumerate(["7.4", "7.5", "3"])]
    labels = [{"id": 0, "label": 7}, {"id": 1, "label": 7}]
    options = {"choices": None, "scale": [1, 10], "labels": labels}
    await label(rows, lambda text: f"Rating: {text.split()[0]}", **options)
    text = shown(capsys, "run", "--id", "0", "1", "2")
    titles = [line for line in text.splitlines() if line.startswith("==")]
    assert titles == ["== 0: right", "== 1: wrong", "== 2: scored"]
    assert text.count("label: 7") == 2
    assert shown(capsys, "run").count("The judge said 7.5, and the label is 7.") == 1


async def test_a_checklists_item_is_listed_by_what_it_lost_points_on(capsys):
    criteria = ["Is polite", "Is brief", {"criterion": "Swears", "points": -1}]
    rows = [{"prompt": "Hi", "response": "Ho", "criteria": criteria}]
    options = {"choices": None, "checklist": "criteria", "template": "{{ criterion }}"}
    await label(rows, lambda text: "no" if "polite" in text else "yes", **options)
    assert shown(capsys, "run").endswith("Lost points on: Is polite; Swears\n")


async def test_a_rows_id_names_all_of_its_items(provider, capsys):
    rows = [PAIR | {"rejected": [WRONG, "No."]}, PAIR | {"id": 8}]
    await judge(provider, rows, out="run")
    assert shown(capsys, "run", "--id", "7").count("== default/") == 2


async def test_rows_and_requests_take_less_room_than_the_data(provider):
    words = random.Random(0).choices([f"word{n}" for n in range(5000)], k=100_000)
    texts = [" ".join(words[n : n + 100]) for n in range(0, len(words), 100)]
    rows = [
        {"prompt": a, "chosen": b, "rejected": c}
        for a, b, c in zip(*[iter(texts)] * 3, strict=False)
    ]
    async with Engine() as engine:
        await engine.run(RewardBenchGen(model="m", base_url=provider.url, dataset=rows), "run")
    sizes = [Path("run", name).stat().st_size for name in ("inputs.jsonl", "requests.jsonl")]
    assert 0 < max(sizes) < sum(map(len, texts))

"""Preference data and saved responses, as other tools write them."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from checkers import Generate, IFEval, Judge, RewardBench, RewardBench2, RewardBenchGen
from checkers.featurebench.predictions import read_predictions
from engine import Data, Engine, InputError
from tests.support import in_process, read_jsonl, write_jsonl
from tests.support.judges import Scripted, block, run


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


class Watcher:
    name = "watcher"

    def __init__(self):
        self.seen = []

    async def score(self, messages):
        self.seen.append([(turn.role, turn.content) for turn in messages])
        return len(messages[-1].content)


async def conversations(rows, kind=RewardBench, **options):
    summary = await Engine().run(kind(model=(model := Watcher()), dataset=rows, **options))
    return summary, model.seen


Q, GOOD, BAD = "Name a fruit.", "A ripe pear.", "No."
PASSAGE = "Pears ripen best when they are off the tree."
ANSWERS = {"chosen": GOOD, "rejected": BAD}
WHOLE = {"chosen": [user(Q), assistant(GOOD)], "rejected": [user(Q), assistant(BAD)]}
A_AND_B = {"question": Q, "response_A": BAD, "response_B": GOOD}
THE_SAME_PAIR = [
    (
        "TRL's conv",
        {"prompt": [user(Q)], "chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]},
    ),
    ("TRL's conv", WHOLE),
    ("TRL's conv", {"prompt": Q + "\n", "messages": WHOLE["chosen"], **WHOLE}),
    ("TRL's conv", {"chosen": WHOLE["chosen"], "rejected": BAD}),
    (
        "TRL's conv",
        {"prompt": Q, "chosen": [assistant([{"type": "text", "text": GOOD}])], "rejected": BAD},
    ),
    ("`messages`", {"messages": WHOLE["chosen"], **ANSWERS}),
    ("hh-rlhf", {k: f"\n\nHuman: {Q}\n\nAssistant: {v}" for k, v in ANSWERS.items()}),
    (
        "ShareGPT",
        {"conversations": [{"from": "human", "value": Q}], "system": ""}
        | {k: {"from": "gpt", "value": v} for k, v in ANSWERS.items()},
    ),
    ("Alpaca", {"instruction": Q, "input": "", "history": [], **ANSWERS}),
    (
        "OpenAI",
        {
            "input": {"messages": [user(Q)], "tools": []},
            "preferred_output": [assistant(GOOD)],
            "non_preferred_output": [assistant(BAD)],
        },
    ),
    ("winner in `label`", {**A_AND_B, "label": "B>A"}),
    ("winner in `winner`", {**A_AND_B, "winner": "y", "model_a": "x", "model_b": "y"}),
    ("winner", {"instruction": Q, "output_1": GOOD, "output_2": BAD, "preference": 1.0}),
    ("winner", {"prompt": Q, "response_0": BAD, "response_1": GOOD, "better_response_id": 1}),
    (
        "winner",
        {
            "conversation_a": WHOLE["chosen"],
            "conversation_b": WHOLE["rejected"],
            "winner": "model_a",
        },
    ),
    ("winner_*", {**A_AND_B, "winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0}),
    ("lists", {"prompt": Q, "chosen": [GOOD], "rejected": [BAD]}),
]


@pytest.mark.parametrize(("layout", "row"), THE_SAME_PAIR)
async def test_each_layout_gives_the_same_pair_and_is_named(layout, row):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "rows.parquet")
    for dataset in (write_jsonl("rows.jsonl", [row]), "rows.parquet"):
        summary, seen = await conversations(dataset)
        assert seen == [[("user", Q), ("assistant", text)] for text in (GOOD, BAD)]
        assert any(layout in note and "were read as" in note for note in summary.notes)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Translate.", "input": "pear"}, [("user", "Translate.\n\npear")]),
        ({"instruction": "Say a.", "input": "a"}, [("user", "Say a.\n\na")]),
        (
            {"prompt": "Task: Translate. pear", "instruction": "Translate.", "input": "pear"},
            [("user", "Task: Translate. pear")],
        ),
        ({"context": ["One.", "Two."], "question": Q}, [("user", f"One.\n\nTwo.\n\n{Q}")]),
        ({"system": "Be brief.", "question": Q}, [("system", "Be brief."), ("user", Q)]),
        ({"system": "Fruit", "prompt": "Fruit?"}, [("system", "Fruit"), ("user", "Fruit?")]),
        (
            {
                "system": "Be brief.",
                "prompt": [{"role": "system", "content": "Be brief."}, user(Q)],
            },
            [("system", "Be brief."), ("user", Q)],
        ),
        (
            {"instruction": Q, "history": [["Hi.", "Hello."]]},
            [("user", "Hi."), ("assistant", "Hello."), ("user", Q)],
        ),
        (
            {"prompt": Q, "tools": [{"name": "pick"}]},
            [("system", '<tools>[{"name": "pick"}]</tools>'), ("user", Q)],
        ),
        (
            {"context": [{"text": "One."}], "question": Q},
            [("user", f'[{{"text": "One."}}]\n\n{Q}')],
        ),
        ({"prompt": "Sum.", "input": [1, 2]}, [("user", "Sum.\n\n[1, 2]")]),
        ({"prompt": Q, "history": "I like pears."}, [("user", f"I like pears.\n\n{Q}")]),
        ({"prompt": Q, "history": ["Hi.", "Hello."]}, [("user", f"Hi.\n\nHello.\n\n{Q}")]),
        ({"messages": [user(Q)], "history": ["Hi."]}, [("system", "Hi."), ("user", Q)]),
        ({"prompt": Q, "history": [[1, 2]], "images": "[]", "image": False}, [("user", Q)]),
        (
            {"prompt": Q, "context": [{"role": "admin"}]},
            [("user", f'[{{"role": "admin"}}]\n\n{Q}')],
        ),
        ({"prompt": Q, "system": ["Be", "brief."]}, [("system", "Be\n\nbrief."), ("user", Q)]),
        (
            {"prompt": Q, "functions": [{"name": "pick"}]},
            [("system", '<functions>[{"name": "pick"}]</functions>'), ("user", Q)],
        ),
        (
            {"prompt": Q, "documents": [{"text": PASSAGE}]},
            [("system", f'<documents>[{{"text": "{PASSAGE}"}}]</documents>'), ("user", Q)],
        ),
        ({"prompt": PASSAGE + Q, "documents": [{"text": PASSAGE}]}, [("user", PASSAGE + Q)]),
        ({"instruction": "Sum.", "input": {"a": 1}}, [("user", 'Sum.\n\n{"a": 1}')]),
        ({"instruction": "Double.", "input": 7}, [("user", "Double.\n\n7")]),
        ({"prompt": [{**user(Q), "refusal": False}]}, [("user", Q)]),
        ({"messages": [user(Q)], "context": "One."}, [("system", "One."), ("user", Q)]),
        ({"prompt": Q, "messages": [user(f"One. {Q}")]}, [("user", f"One. {Q}")]),
        (
            {"prompt": "why", "messages": [user("Say why."), assistant("So.")]},
            [("user", "Say why."), ("assistant", "So."), ("user", "why")],
        ),
        (
            {"prompt": [user(Q), {"role": "tool", "content": {"text": "a", "n": 3}}]},
            [("user", Q), ("tool", '{"text": "a", "n": 3}')],
        ),
    ],
)
async def test_the_whole_prompt_is_shown(row, prompt):
    _, seen = await conversations([row | ANSWERS])
    assert seen[0] == [*prompt, ("assistant", GOOD)]


@pytest.mark.parametrize("kind", [RewardBench, RewardBench2])
async def test_a_column_of_text_that_is_not_shown_is_named(kind):
    rows = [{"prompt": Q, "passage": PASSAGE, "source": "An orchard", **ANSWERS}]
    summary, _ = await conversations(rows, kind)
    assert any("leaving out `passage` (" in note for note in summary.notes)
    summary, seen = await conversations(rows, kind, columns={"context": "passage"})
    assert PASSAGE in seen[0][0][1]
    assert not any("leaving out" in note for note in summary.notes)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": Q, "input": "A green one."}, [("user", f"{Q}\n\nA green one.")]),
        ({"prompt": f"<|im_start|>user\n{Q}<|im_end|>"}, [("user", Q)]),
        ({"context": "One."}, [("system", "One."), ("user", Q)]),
        ({"history": [["Hi.", "Yes?"]]}, [("user", "Hi."), ("assistant", "Yes?"), ("user", Q)]),
    ],
)
async def test_what_the_sides_do_not_repeat_is_still_shown(row, prompt):
    _, seen = await conversations([row | WHOLE])
    assert seen == [[*prompt, ("assistant", text)] for text in (GOOD, BAD)]


async def shown(row):
    """What the judge sees of the chosen side, and of the rejected one."""
    judge = Scripted("[[A]]")
    _, (result,) = await run(RewardBenchGen(model=judge, dataset=[row]))
    text = judge.requests[0].messages[-1].content
    tag = "answer" if "<question>" in text else "conversation"
    return [block(f"{tag}_{'AB'[result['detail']['order'].index(n)]}", text) for n in (0, 1)]


async def test_each_side_keeps_its_own_earlier_turns():
    ending = [user("Thanks."), assistant("Welcome.")]
    assert await shown({name: [*turns, *ending] for name, turns in WHOLE.items()}) == [
        f"User: {Q}\n\nAssistant: {text}\n\nUser: Thanks.\n\nAssistant: Welcome."
        for text in (GOOD, BAD)
    ]


@pytest.mark.parametrize("rejected", [BAD, [assistant(BAD)]])
async def test_one_sides_use_of_a_tool_is_not_lent_to_the_other(rejected):
    chosen = [assistant("Checking."), {"role": "tool", "content": "pear"}, assistant(GOOD)]
    assert await shown({"prompt": [user(Q)], "chosen": chosen, "rejected": rejected}) == [
        f"User: {Q}\n\nAssistant: Checking.\n\nTool: pear\n\nAssistant: {GOOD}",
        f"User: {Q}\n\nAssistant: {BAD}",
    ]


async def test_sides_that_share_no_turn_are_both_shown():
    row = WHOLE | {"rejected": [user("Name a rock."), assistant(BAD)]}
    assert (await shown(row))[1] == f"User: Name a rock.\n\nAssistant: {BAD}"
    with pytest.raises(InputError, match="row 1: the answers share no question"):
        await run(RewardBenchGen(model=Scripted(""), dataset=[row], modifier="Atla"), "other")


async def test_a_long_conversation_of_ones_own_is_judged():
    opening = "".join(f"\n\nHuman: {n}?\n\nAssistant: {n}." for n in range(3))
    row = {k: f"{opening}\n\nHuman: {Q}\n\nAssistant: {v}" for k, v in ANSWERS.items()}
    assert (await shown(row))[0] == row["chosen"].strip().replace("Human:", "User:")


@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, tool_calls=[{"id": "1", "function": {"name": "pick", "arguments": "{}"}}]),
        assistant("", function_call={"name": "pick", "arguments": "{}"}),
        assistant([{"type": "tool_use", "id": "1", "name": "pick", "arguments": "{}"}]),
        {"content": "", "function_call": {"name": "pick", "arguments": "{}"}},
        {"from": "function_call", "value": '{"name": "pick", "arguments": "{}"}'},
    ],
)
async def test_a_tool_call_is_shown(turn):
    call, _ = await shown({"prompt": Q, "chosen": turn, "rejected": BAD})
    assert call == '<tool_call>{"name": "pick", "arguments": "{}"}</tool_call>'


async def test_texts_with_a_shared_opening_are_split_between_words():
    _, seen = await conversations([{"chosen": "The sky is blue.", "rejected": "The sky is black."}])
    assert seen[0] == [("user", "The sky is"), ("assistant", " blue.")]


async def test_each_chosen_answer_meets_each_rejected_one_as_one_cluster():
    row = {"id": 7, "prompt": Q, "chosen": ["a", "aaa"], "rejected": ["", "bb"]}
    _, results = await run(RewardBench(model="baseline/length", dataset=[row]))
    scores = {result["id"].removeprefix("default/7/"): result["score"] for result in results}
    assert scores == {"c1r1": 1, "c1r2": 0, "c2r1": 1, "c2r2": 1}
    assert len({result["group"] for result in results}) == 1
    _, results = await run(RewardBench2(model="baseline/length", dataset=[row]), "v2")
    assert [(r["id"], r["score"]) for r in results] == [("default/7/c1", 0), ("default/7/c2", 1)]


async def test_ties_are_counted():
    summary, _ = await conversations(
        [A_AND_B | {"label": x} for x in ("A=B", "b", "tie (bothbad)")]
    )
    assert (summary.counts.planned, summary.skipped) == (1, {"a tie": 2})


ALIKE = {"chosen": "It is 4.", "rejected": "It is 5."}
PICTURE = [{"type": "text", "text": Q}, {"type": "image_url", "image_url": {"url": "a.png"}}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": [user(PICTURE)], **ANSWERS}], "`prompt` has a part of the type `image_url`"),
        ([{"prompt": Q, "images": ["a.png"], **ANSWERS}], "has `images`, and only text"),
        ([{"prompt": Q, "videos": ["a.mp4"], **ANSWERS}], "has `videos`, and only text"),
        ([{"prompt": Q, "chosen": [assistant(None)], "rejected": BAD}], "without `content`"),
        ([{"prompt": Q, "chosen": None, "rejected": BAD}], "`chosen` must be text"),
        ([{"query": "2 + 2?", **ALIKE}], "'query'.*--columns prompt=NAME"),
        ([{"prompt": "2 + 2?", **ALIKE}, ALIKE], "row 2: missing the field `prompt`"),
        ([ALIKE, {"prompt": "2 + 2?", **ALIKE}], "row 2: has a `prompt`, which the rows before"),
        ([A_AND_B | {"label": 1}], "may count from 0 or from 1; write A, B or tie"),
        ([A_AND_B | {"label": None}], "no winner is given"),
        ([{"prompt": Q, "chosen": ["a"] * 200, "rejected": ["b"] * 200}], "40,000 pairs"),
    ],
)
async def test_what_cannot_be_shown_or_understood_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        await conversations(rows)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "completion": GOOD},
        {"instruction": Q, "input": "", "output": GOOD},
        {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": GOOD}]},
    ],
)
async def test_a_lone_answer_is_scored(row):
    assert (await conversations([row]))[1] == [[("user", Q), ("assistant", GOOD)]]


def test_columns_on_the_command_line_reach_rescore():
    Path("rows.csv").write_text("UID,Ask,good,bad\nx,Why?,Because.,No\n")
    names = ["id=uid", "prompt=Ask", "chosen=good", "rejected=bad"]
    command = ["run", "rewardbench", "--model", "baseline/length", "--dataset", "rows.csv"]
    assert in_process(*command, "--columns", *names, "--out", "run").returncode == 0
    assert [(r["id"], r["score"]) for r in read_jsonl("run/results.jsonl")] == [("default/x", 1)]
    assert in_process("rescore", "run").returncode == 0


async def test_a_header_is_matched_in_any_case_and_repeated_as_written():
    Path("rows.csv").write_text(f"ID,Prompt,Response A,Response B,Winner\n7,{Q},{BAD},{GOOD},B\n")
    _, (result,) = await run(RewardBench(model="baseline/length", dataset="rows.csv"))
    assert (result["id"], result["score"]) == ("default/7", 1)
    assert read_jsonl("run/baseline/length_outputs.jsonl")[0]["Winner"] == "B"


async def test_columns_may_swap_hide_and_reach_inside():
    row = {"doc": {"asks": [Q]}, "system": "gpt-4", "chosen": BAD, "rejected": GOOD}
    names = {"prompt": "doc.asks.0", "system": "", "chosen": "rejected", "rejected": "chosen"}
    assert (await conversations([row], columns=names))[1][0] == [("user", Q), ("assistant", GOOD)]


async def test_a_template_sees_a_column_under_both_names():
    options = {"template": "{{ prompt }} {{ q }}", "choices": ["yes", "no"], "verbatim": True}
    model, rows = Scripted("yes"), [{"uid": "x", "q": "Why?"}]
    _, results = await run(
        Judge(model=model, dataset=rows, columns=["id=uid", "prompt=q"], **options)
    )
    assert (results[0]["id"], model.requests[0].messages[0].content) == ("x", "Why? Why?")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["id=uidd"], "unknown column `uidd`; did you mean `uid`"),
        (["subst=uid"], "unknown name `subst`; did you mean `subset`"),
        (["uid"], "is written OURS=THEIRS"),
        (["id=uid", "id=prompt"], "gives `id` twice"),
    ],
)
async def test_a_slip_in_columns_is_refused(names, message):
    with pytest.raises(InputError, match=message):
        await conversations([{"uid": 1, "prompt": Q, **ANSWERS}], columns=names)


PROMPT = {"key": 7, "prompt": Q, "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
THINKING = {"type": "thinking", "thinking": "Hm, well.", "signature": ""}
FAILED = {"custom_id": "7", "response": {"status_code": 500, "body": {}}, "error": None}


def in_batch(body):
    return {"custom_id": "7", "response": {"status_code": 200, "body": body}, "error": None}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": f"\n{Q} ", "response": GOOD},
        {"7": GOOD},
        {"prompt": Q, "response": GOOD, "context": [1, 2]},
        {"prompt": Q, "response": GOOD, "input": f"<|user|>{Q}<|assistant|>"},
        {"prompt": Q, "response": GOOD, "instruction": "No commas.", "key": 7},
        {"doc_id": 0, "doc": PROMPT, "resps": [[GOOD]], "filtered_resps": [GOOD]},
        in_batch({"choices": [{"message": assistant(GOOD, reasoning_content="Hm, well.")}]}),
        in_batch({"choices": [{"text": GOOD}]}),
        in_batch(
            {
                "output": [
                    {"type": "reasoning", "summary": []},
                    {"type": "message", "content": [{"type": "output_text", "text": GOOD}]},
                ]
            }
        ),
        {
            "custom_id": "7",
            "result": {
                "type": "succeeded",
                "message": assistant([THINKING, {"type": "text", "text": GOOD}]),
            },
        },
        {"key": "7", "response": {"candidates": [{"content": {"parts": [{"text": GOOD}]}}]}},
        {"instruction": Q, "output": GOOD, "generator": "m"},
        {"id": 1, "messages": WHOLE["chosen"]},
    ],
)
async def test_saved_responses(row):
    saved = write_jsonl("saved.jsonl", [row])
    _, (result,) = await run(IFEval(dataset=[PROMPT], responses=saved))
    assert (result["detail"]["response"], result["score"]) == (GOOD, 1)
    assert "reworded" not in result["detail"]


async def test_a_tool_call_in_a_batchs_output_is_its_response():
    row = in_batch({"output": [{"type": "function_call", "call_id": "1", "name": "pick"}]})
    _, (result,) = await run(IFEval(dataset=[PROMPT], responses=[row]))
    assert result["detail"]["response"] == '<tool_call>{"name": "pick"}</tool_call>'


async def test_a_failed_request_is_no_response_and_replaces_none():
    saved = [in_batch({"choices": [{"text": GOOD}]}), FAILED, FAILED | {"custom_id": "8"}]
    prompts = [PROMPT, PROMPT | {"key": 8, "prompt": "Why?"}]
    _, results = await run(IFEval(dataset=prompts, responses=saved))
    assert [result["status"] for result in results] == ["scored", "error"]


async def test_prompts_that_differ_only_in_white_space_keep_their_own_responses():
    prompts = [PROMPT | {"key": n, "prompt": Q + " " * n} for n in (1, 2)]
    saved = [{"prompt": row["prompt"], "response": str(row["key"])} for row in prompts]
    _, results = await run(IFEval(dataset=prompts, responses=saved))
    assert [result["detail"]["response"] for result in results] == ["1", "2"]


async def test_a_runs_folder_gives_its_responses_or_is_refused():
    await run(Generate(model=Scripted(GOOD), dataset=[PROMPT], samples=2), "runs/answers")
    for number, saved in enumerate(["runs/answers", "runs/answers/results.jsonl"]):
        await run(IFEval(dataset=[PROMPT], responses=saved), f"run{number}")
        results = read_jsonl(f"run{number}/results.jsonl")
        assert {r["attempt"]: r["detail"]["response"] for r in results} == {1: GOOD, 2: GOOD}
    assert (await conversations("runs/answers"))[1] == [[("user", Q), ("assistant", GOOD)]] * 2
    await run(RewardBench(model="baseline/length", dataset=[WHOLE]), "runs/pairs")
    for folder, message in (("runs/pairs", "holds no responses"), ("runs", "several runs")):
        with pytest.raises(InputError, match=message):
            await conversations(folder)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "row", [{"model_patch": "d"}, {"instance_id": "a", "model_patch": "d"}, "d"]
)
async def test_predictions_keyed_by_id(row, indent):
    other = row | {"instance_id": "b"} if isinstance(row, dict) else row
    Path("preds.json").write_text(json.dumps({"a": row, "b": other}, indent=indent))
    rows = [each.value async for each in read_predictions(Data(), "preds.json")]
    assert [(each.instance_id, each.patch) for each in rows] == [("a", "d"), ("b", "d")]

"""A failure is charged to whoever failed, in every later run, export and gate."""

import random

import pytest

from checkers import Arena, IFEval, Judge
from engine import Engine, RewardFunction
from tests.support import in_process, read_jsonl, write_jsonl
from tests.support.judges import Scripted, run
from tests.support.provider import completion, failure, user_text

ECHO = {"template": "{{ response }}", "verbatim": True}
YES_OR_NO = ("--template", "{{ response }}", "--verbatim", "--choices", "yes", "no")


def echo():
    return Scripted(lambda text: text)


def answered(*responses):
    return [{"id": n, "prompt": f"Q{n}", "response": text} for n, text in enumerate(responses)]


def command(provider, benchmark, out, *words):
    where = ("--model", "m", "--base-url", provider.url, "--max-retries", 0, "--out", out)
    return in_process("run", benchmark, *where, *words)


async def test_a_reply_without_a_rating_lowers_no_answers_score():
    rows = answered(*["10"] * 80, *["Hm."] * 20)
    summary, results = await run(Judge(model=echo(), dataset=rows, scale=(1, 10), **ECHO))
    assert (summary.metrics["score"].value, summary.unscored) == (1, 20)
    assert (results[-1]["status"], results[-1]["score"]) == ("unreadable", None)
    async with Engine() as engine, engine.scorer(Judge(model=echo(), scale=(1, 10), **ECHO)) as s:
        assert [result.score for result in await s.score(rows[79:81])] == [1, None]


async def test_it_counts_against_a_judge_that_is_under_test():
    rows = [row | {"human": "yes"} for row in answered("yes", "Hm.")]
    judge = Judge(model=echo(), dataset=rows, choices=["yes", "no"], label="human", **ECHO)
    assert (await run(judge))[0].metrics["agreement"].value == 0.5


def test_a_run_with_no_readable_verdict_exits_with_3(provider):
    provider.respond = lambda body: "Hm."
    rows = write_jsonl("rows.jsonl", answered("a", "b"))
    done = command(provider, "judge", "run", "--dataset", rows, *YES_OR_NO)
    assert (done.returncode, "no reply could be read" in done.stderr) == (3, True)


async def test_graded_scores_that_lie_close_together_have_a_narrow_interval():
    rows = answered(*"789" * 27)
    summary, _ = await run(Judge(model=echo(), dataset=rows, scale=(1, 10), **ECHO))
    score = summary.metrics["score"]
    assert 0.015 < score.value - score.low < 0.025 and 0.015 < score.high - score.value < 0.025


@pytest.mark.parametrize("given", [("--dataset",), ("--dataset", "rows.jsonl", "--responses")])
def test_rows_that_generate_failed_on_pass_no_gate(provider, given):
    rows = write_jsonl("rows.jsonl", [{"id": n, "prompt": str(n)} for n in range(100)])
    provider.respond = lambda body: failure(400) if int(user_text(body)) % 5 > 2 else "yes"
    assert command(provider, "generate", "answers", "--dataset", rows).returncode == 3
    provider.respond = user_text
    done = command(provider, "judge", "run", *given, "answers", *YES_OR_NO, "--min-score", 0.8)
    assert done.returncode == 3 and "gate passed" not in done.stdout


def test_an_answer_that_was_cut_off_stays_so_in_a_folder_and_an_export(provider):
    rows = [{"key": n, "prompt": n, "instruction_id_list": ["punctuation:no_comma"]} for n in "01"]
    provider.respond = lambda body: completion(
        "yes", "length" if user_text(body) == "1" else "stop"
    )
    command(provider, "generate", "answers", "--dataset", write_jsonl("rows.jsonl", rows))
    assert in_process("export", "answers", "--rows", "--out", "saved.jsonl").returncode == 0
    provider.respond = user_text
    for saved in ("answers", "saved.jsonl"):
        given = ("--dataset", "rows.jsonl", "--responses", saved)
        given += ("--columns", "response=engine_reply") if saved != "answers" else ()
        command(provider, "judge", f"judge-{saved}", *given, *YES_OR_NO)
        in_process("run", "ifeval", *given, "--out", f"ifeval-{saved}")
        for out in (f"judge-{saved}", f"ifeval-{saved}"):
            found = {r["id"]: (r["status"], r["score"]) for r in read_jsonl(f"{out}/results.jsonl")}
            assert found == {"0": ("scored", 1), "1": ("truncated", 0)}


async def test_the_mark_of_a_failed_call_is_not_judged_and_an_empty_answer_is():
    def answers(name, *texts):
        rows = [
            {"question_id": n, "choices": [{"index": 0, "turns": [{"content": text}]}]}
            for n, text in enumerate(texts)
        ]
        return write_jsonl(f"{name}.jsonl", rows)

    judge, questions = Scripted("[[A>B]]"), [{"question_id": n, "prompt": f"Q{n}"} for n in (0, 1)]
    files = [answers("old", "a", "b"), answers("new", "$ERROR$", "")]
    summary, _ = await run(Arena(model=judge, dataset=questions, answers=files))
    assert (summary.counts.error, summary.counts.scored, len(judge.requests)) == (1, 1, 2)


@pytest.mark.parametrize("opened", [True, False])
def test_reasoning_that_never_ends_earns_nothing_whoever_opened_it(opened):
    prompt, response = (
        ("Assistant: <think>\n", "First") if opened else ("Assistant:", "<think>First")
    )
    with RewardFunction(IFEval()) as reward:
        assert reward([prompt], [response], instruction_id_list=[["punctuation:no_comma"]]) == [0]


@pytest.mark.parametrize("struck", ["old", "new"])
@pytest.mark.parametrize(
    ("seed", "faults"),
    list(enumerate([["Hm."], ["400"], ["$ERROR$"], [None], ["Hm.", "400", "$ERROR$", None]])),
)
def test_no_failures_turn_a_failing_gate_into_a_passing_one(provider, seed, faults, struck):
    """The truth is 0.6 against 0.9. Failures strike mostly the rows that the new run gets wrong."""
    draw = random.Random(f"{seed}{struck}")
    rate = draw.choice([0.8, 0.9, 1])
    truths = {"old": [n % 10 < 9 for n in range(60)], "new": [n % 10 < 6 for n in range(60)]}

    def rows(name):
        for n, is_right in enumerate(truths[name]):
            fails = name == struck and draw.random() < (0.05 if truths["new"][n] else rate)
            if response := draw.choice(faults) if fails else "yes" if is_right else "no":
                yield {"key": n, "response": response}

    provider.respond = lambda body: failure(400) if user_text(body) == "400" else user_text(body)
    write_jsonl("rows.jsonl", [{"id": n, "prompt": f"Q{n}"} for n in range(60)])

    def judge(name, out, *gate):
        given = ("--dataset", "rows.jsonl", "--responses", f"{name}.jsonl", "--seed", seed)
        return command(provider, "judge", out, *given, *YES_OR_NO, *gate)

    for name in truths:
        write_jsonl(f"{name}.jsonl", list(rows(name)))
        judge(name, name)
    gates = [
        judge("new", "floor", "--min-score", 0.8),
        judge("new", "against", "--against", "old", "--max-drop", 0.15),
        in_process("compare", "old", "new", "--max-drop", 0.15),
    ]
    assert [gate.stdout for gate in gates if gate.returncode not in (1, 3)] == []
    assert [gate.stdout for gate in gates if "gate passed" in gate.stdout] == []

"""The shared base, through a benchmark that wants the response to end in the gold."""

import pytest

from checkers.generate.benchmark import Generate
from checkers.grading.benchmark import NO_ANSWER, Grader
from checkers.grading.rows import Problem, first_in
from checkers.grading.samples import majority
from checkers.responses.prompts import question_of
from engine import InputError, ItemError, Outcome, RewardFunction
from tests.support import read_jsonl
from tests.support.grading import Says, run, values


class LastWord(Grader[str], kw_only=True, frozen=True):
    has_majority = True
    gold_type = str
    gold_columns = ("answer", "reward_model.ground_truth")

    def read(self, row, fields):
        return Problem(question_of(row, fields)[0], first_in(row, fields, self.gold_columns))

    def instruct(self, question, gold):
        return f"{question} End in one word."

    async def grade(self, reply, gold, prompt, ports):
        word = reply.answer.split()[-1]
        if word == "crash":
            raise ItemError("the grader failed")
        if word == "pass":
            return NO_ANSWER
        return Outcome(score=word == gold, detail={"answer": word, "gold": gold})


async def test_each_failure_is_charged_to_whoever_failed(tmp_path):
    responses = ["blue", "red", "pass", "", "<think>blue", "<think>blue</think>", "crash", None]
    rows = [
        {"id": n, "prompt": "Sky?", "answer": "blue", "response": r}
        for n, r in enumerate(responses)
    ]
    rows.append({**rows[0], "id": 8, "finish": "length"})
    summary = await run(LastWord(dataset=rows), tmp_path)
    results = sorted(read_jsonl(tmp_path / "results.jsonl"), key=lambda result: result["id"])
    assert [result["status"] for result in results] == [
        *("scored", "scored", "unreadable", "unreadable", "truncated", "unreadable"),
        *("error", "error", "truncated"),
    ]
    assert values(summary) == {"accuracy": round(1 / 7, 4)}
    assert not summary.complete


def test_as_a_reward_only_the_graders_failure_gives_none():
    completions = ["blue", "red", "pass", "", "<think>blue", "crash", "blue"]
    with RewardFunction(LastWord()) as reward:
        answers = [*["blue"] * 6, None]
        assert reward(["Sky?"] * 7, completions, answer=answers) == [1, 0, 0, 0, 0, None, None]
        assert reward(["Sky?"], ["blue"], reward_model=[{"ground_truth": "blue"}]) == [1]
        with pytest.raises(InputError, match="missing the field `answer`"):
            reward(["Sky?"], ["blue"], anwser=["blue"])


SAMPLES = {"Sky?": ["blue", "blue", "red", "pass"], "Sea?": ["red", "red", "red", "blue"]}
FIGURES = {"accuracy": 0.375, "pass@2": round((5 / 6 + 1 / 2) / 2, 4), "majority": 0.5}


async def test_samples_give_the_same_figures_from_every_source(tmp_path):
    prompts = [{"prompt": prompt, "answer": "blue"} for prompt in SAMPLES]
    listed = [row | {"responses": SAMPLES[row["prompt"]]} for row in prompts]
    scattered = [row | {"response": SAMPLES[row["prompt"]][n]} for n in range(4) for row in prompts]
    said = [text for texts in SAMPLES.values() for text in texts]
    await run(Generate(dataset=prompts, model=Says(*said), samples=4), tmp_path / "generated")
    sources = [
        {"dataset": prompts, "model": Says(*said), "samples": 4},
        {"dataset": listed},
        {"dataset": scattered},
        {"dataset": prompts, "responses": scattered},
        {"dataset": prompts, "responses": tmp_path / "0"},
        {"dataset": tmp_path / "generated"},
    ]
    summaries = [
        await run(LastWord(**source, pass_k=[2]), tmp_path / str(number))
        for number, source in enumerate(sources)
    ]
    assert values(summaries[0]) == FIGURES
    assert all(summary.metrics == summaries[0].metrics for summary in summaries)


async def test_copies_of_a_sample_do_not_narrow_the_interval():
    rows = [{"prompt": f"Q{n}", "answer": "a", "responses": ["ab"[n % 2]]} for n in range(20)]
    copied = [row | {"responses": row["responses"] * 8} for row in rows]
    one, many = [(await run(LastWord(dataset=d))).metrics["accuracy"] for d in (rows, copied)]
    assert (many.low, many.high) == pytest.approx((one.low, one.high))


async def test_a_prompt_without_a_saved_response_is_an_error():
    prompts = [{"prompt": prompt, "answer": "blue"} for prompt in SAMPLES]
    saved = [{"prompt": "Sky?", "response": "blue"}]
    summary = await run(LastWord(dataset=prompts, responses=saved))
    assert (summary.counts.scored, summary.counts.error, summary.complete) == (1, 1, False)


async def test_a_template_replaces_our_words():
    rows, model = [{"prompt": "Sky?", "answer": "blue", "hint": "Look up."}], Says("blue", "blue")
    await run(LastWord(dataset=rows, model=model))
    await run(LastWord(dataset=rows, model=model, template="{{ hint }} {{ prompt }}", system="Hi."))
    assert [[turn.content for turn in each.messages] for each in model.requests] == [
        ["Sky? End in one word."],
        ["Hi.", "Look up. Sky?"],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Says(), "pass_k": [1, 4]}, "`pass_k` is 4, but `samples` is 1"),
        ({"pass_k": [0]}, "whole numbers from 1"),
        ({"samples": 2}, "are for a `model`"),
        ({"model": Says(), "responses": []}, "not both"),
        ({}, "row 1: has no `response`"),
    ],
)
async def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        await run(LastWord(dataset=[{"prompt": "Sky?", "answer": "blue"}], **options))


def test_answers_that_tie_share_the_credit():
    assert majority(["a", "b", None, None, None], [1, 0, 0, 0, 0]) == 0.5
    assert majority([None], [0]) == 0

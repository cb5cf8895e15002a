import json
from pathlib import Path

import pytest

from checkers import Math
from engine import Completion, InputError, RewardFunction
from tests.support import in_process, read_jsonl, write_jsonl
from tests.support.grading import Says, read_gzipped, run, score, values
from tests.support.provider import user_text

GSM8K_MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


async def test_every_gsm8k_verdict_is_the_recorded_one(shared_data):
    problems = read_gzipped(shared_data / "answers/gsm8k_solutions.jsonl.gz")
    rows = [row | row[model] for row in problems for model in GSM8K_MODELS]
    results = await score(Math(columns=["response=solution"]), rows)
    assert len(results) == 5276
    assert [result.score for result in results] == [row["is_correct"] for row in rows]


async def test_math_500s_own_solutions_are_all_right(shared_data):
    dataset = shared_data / "answers/math500.jsonl.gz"
    summary = await run(Math(dataset=dataset, columns=["response=solution"]))
    assert (values(summary), summary.counts.scored) == ({"accuracy": 1}, 500)
    assert len(summary.subsets) == 7


async def test_hardverify_is_graded_at_least_as_well_as_by_math_verify(shared_data):
    problems = json.loads((shared_data / "answers/HardVerify-Math.json").read_bytes())
    kinds = ("fn_output", "tn_output")
    rows = [row | {"response": rf"\boxed{{{row[kind]}}}"} for row in problems for kind in kinds]
    accepted = [result.score == 1 for result in await score(Math(time_limit=60), rows)]
    assert sum(accepted[::2]) >= 153
    assert sum(accepted[1::2]) <= 2


async def test_the_public_layouts_are_read_as_they_are():
    verl = [{"role": "user", "content": "Q"}]
    rows = [
        {"question": "Q", "answer": "It is 5 * 5 = <<5*5=25>>25.\n#### 25"},
        {"problem": "Q", "solution": r"So $\boxed{25}$.", "type": "Algebra"},
        {"problem": "Q", "answer": "025", "solution": "A long story."},
        {"ID": "2024-I-1", "Problem": "Q", "Solution": "A long story.", "Answer": 25},
        {"prompt": verl, "data_source": "gsm8k", "reward_model": {"ground_truth": "25"}},
        {"prompt": "Q", "answer": 25.0},
        {"prompt": "Q", "final_answer": ["$25$"]},
    ]
    results = await score(Math(), [row | {"response": "The answer is 25."} for row in rows])
    assert [result.score for result in results] == [1] * 7
    assert (results[1].subset, results[3].id, results[4].subset) == ("Algebra", "2024-I-1", "gsm8k")


def test_an_answer_past_a_limit_earns_nothing_and_holds_up_no_other():
    answers = ["9^{9^{9^{9^{9}}}}", "1+" * 3000 + "1", "(" * 40 + "2" + ")" * 40, r"\sqrt{4}"]
    with RewardFunction(Math(time_limit=1), out="run") as reward:
        assert reward(["Q"] * 4, [rf"\boxed{{{a}}}" for a in answers], answer=[2] * 4) == [
            0,
            0,
            0,
            1,
        ]
    reasons = {result["detail"].get("reason") for result in read_jsonl("run/results.jsonl")}
    assert reasons == {
        "in checking it, it took over 1 s",
        "the answer has over 4,096 characters",
        "the answer is nested over 32 deep",
        None,
    }


async def test_a_gold_that_cannot_be_parsed_is_reported_and_costs_nothing(caplog):
    def reply(_):
        assert "row 2: the gold cannot be parsed" in caplog.text
        return r"\boxed{1/2}"

    rows = [{"prompt": "A", "answer": r"\frac12"}, {"prompt": "B", "answer": r"\frac{1}{"}]
    asked = await run(Math(dataset=rows, model=(model := Says(reply, reply)), samples=2))
    assert (asked.skipped, len(model.requests)) == ({"the gold cannot be parsed": 1}, 2)
    assert model.requests[0].messages[0].content.endswith(r"final answer in \boxed{}.")
    saved = await run(Math(dataset=[row | {"response": "1/2"} for row in rows]))
    assert values(asked)["accuracy"] == values(saved)["accuracy"] == 1
    assert "Responses that are left out, as the gold cannot be parsed: 1." in saved.notes


def test_a_gold_that_cannot_be_parsed_gives_no_reward_whatever_the_response():
    texts = ["1/2", "", "That is beyond me, I am afraid.", "<think>So", "(" * 40 + "2" + ")" * 40]
    with RewardFunction(Math()) as reward:
        assert reward(["Q"] * 5, texts, answer=[r"\frac{1}{"] * 5) == [None] * 5
        assert reward(["Q"] * 5, texts, answer=[r"\frac12"] * 5) == [1, 0, 0, 0, 0]


async def test_a_worked_solution_that_marks_no_answer_is_no_gold():
    solutions = ["Adding gives $x = 12$, so there are 12 apples.", "12", "The answer is 12."]
    summary = await run(
        Math(dataset=[{"problem": "Q", "solution": s, "response": "12"} for s in solutions])
    )
    assert (summary.metrics["accuracy"].value, sum(summary.skipped.values())) == (1, 1)


async def test_words_are_no_answer_unless_the_gold_has_some():
    rows = [{"prompt": "Q", "answer": a, "response": "No idea"} for a in (r"\sqrt2", r"\text{odd}")]
    assert [result.status for result in await score(Math(), rows)] == ["unreadable", "scored"]


async def test_samples_vote_by_value_and_not_by_spelling():
    responses = ["1/2", "0.5", r"\boxed{\frac{2}{4}}", "3", "3", "No idea", "No idea"]
    rows = [
        {"prompt": f"Q{gold}", "answer": gold, "responses": responses} for gold in (0.5, 3, 3.0)
    ]
    found = values(await run(Math(dataset=rows, pass_k=7)))
    assert found == {"accuracy": round(1 / 3, 4), "pass@7": 1, "majority": round(1 / 3, 4)}


async def test_a_base_models_own_answer_counts_though_its_invented_one_is_cut_off():
    went_on = Completion(
        "The answer is 4.\n\nQuestion: And 3 + 3?\nThe answer is 6.\n\nQ", "length"
    )
    model = Says(went_on, Completion("The answer is 4, unless", "length"))
    rows = [{"prompt": prompt, "answer": 4} for prompt in "AB"]
    summary = await run(Math(dataset=rows, model=model))
    assert (values(summary), summary.counts.truncated) == ({"accuracy": 0.5}, 1)


async def test_a_judge_hears_only_what_the_rule_rejects_and_must_agree_with_itself():
    def verdict(question):
        if "biased" in question:
            return "Verdict: yes" if question.index("12") < question.index("biased") else "no"
        return "Hm." if "mute" in question else f"Verdict: {'yes' if 'dozen' in question else 'no'}"

    answers = ["12", r"\text{a dozen}", "13", r"\text{biased}", r"\text{mute}"]
    responses = [*(rf"\boxed{{{answer}}}" for answer in answers), "No idea."]
    rows = [{"id": n, "prompt": "Q", "answer": 12, "response": r} for n, r in enumerate(responses)]
    summary = await run(Math(dataset=rows, judge=(judge := Says(*[verdict] * 6))))
    assert values(summary) == {"accuracy": 2 / 5, "accuracy_by_rule": round(1 / 6, 4)}
    assert (summary.errors, judge.replies) == ({"the judge gave no verdict": 1}, [])


async def test_the_summary_says_when_the_rules_figure_covers_fewer_answers():
    rows = [{"prompt": gold, "answer": gold, "response": "1"} for gold in ("1", r"\frac{1}{")]
    summary = await run(Math(dataset=rows, judge=Says("Verdict: no")))
    assert values(summary) == {"accuracy": 0.5, "accuracy_by_rule": 1}
    assert any("accuracy_by_rule leaves out" in note for note in summary.notes)


def test_a_judge_is_added_to_a_run_later_and_gets_none_of_the_models_options(provider):
    provider.respond = lambda body: "Verdict: yes" if "first_answer" in user_text(body) else "13"
    write_jsonl("rows.jsonl", [{"problem": "Q", "answer": "12"}])
    command = ["run", "math", "--dataset", "rows.jsonl", "--out", "run", "--model", "openai/m"]
    command += ["--base-url", provider.url, "--extra-body", '{"top_k": 5}']
    assert in_process(*command).returncode == 0
    assert "the answer is 13; the gold is 12" in in_process("show", "run").stdout
    judged = in_process(*command, "--judge", "openai/j", "--judge-base-url", provider.url)
    assert "accuracy_by_rule" in judged.stdout, judged.stderr
    assert [(b["model"], b.get("top_k")) for b in provider.bodies] == [("m", 5), *[("j", None)] * 2]
    assert in_process("rescore", "run").returncode == 0


async def test_several_golds_are_refused():
    with pytest.raises(InputError, match="row 1: `answer` must be one text"):
        await run(Math(dataset=[{"prompt": "Q", "answer": [1, 2], "response": "1"}]))


async def test_a_tables_gold_is_never_guessed():
    Path("rows.csv").write_text('problem,answer,response\nQ,#N/A,1\nR,"1,200",1200\n')
    summary = await run(Math(dataset="rows.csv"))
    assert (values(summary), summary.skipped) == ({"accuracy": 1}, {"`answer` is blank": 1})
    Path("rows.csv").write_text("problem;answer;response\nQ;1,5;1.5\n")
    with pytest.raises(InputError, match="1,5 may be a decimal or a list"):
        await run(Math(dataset="rows.csv"))


@pytest.mark.parametrize(
    ("gold", "answer", "is_right"),
    [("east", "seat", 0), (r"\text{no}", "on", 0), (r"\text{East}", "east", 1), ("xy", "yx", 1)],
)
async def test_a_word_is_no_product_of_letters(gold, answer, is_right):
    row = {"prompt": "Q", "answer": gold, "response": rf"\boxed{{{answer}}}"}
    assert (await score(Math(), [row]))[0].score == is_right

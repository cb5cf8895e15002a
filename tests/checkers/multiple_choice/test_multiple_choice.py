import re
from pathlib import Path

import pytest

from checkers import MultipleChoice
from checkers.multiple_choice.options import Key
from checkers.multiple_choice.reading import choice_in
from engine import InputError, RewardFunction
from tests.support.grading import Says, read_gzipped, run, score, values

OPTIONS = ["A cat", "E. coli", "Paris", "42", *"vwxyz"]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("The answer is (B).", "B"),
        ("The answer is B. No, wait: the correct answer is **C**.", "C"),
        ("**Final Answer:**\n\nD) 42", "D"),
        ("Answer: $B$", "B"),
        ("answer: c", "C"),
        (r"So $\boxed{\text{(D)}}$", "D"),
        ("Hm. <answer>B</answer>", "B"),
        ('{"answer": "C"}', "C"),
        ("The answer is A because B is false.", "A"),
        ("The answer is B, and C is a trap.", "B"),
        ("The answer is C. If the answer is D, we get 0.", "C"),
        ("The answer is C. The wrong answer is D.", "C"),
        ("The answer is E. coli.", "B"),
        ("The answer is (B), E. coli", "B"),
        ("Answer: B\nAnother possible answer is C, but no.", "B"),
        ("The answer is B. I don't think the answer is C.", "B"),
        ("The answer is Paris.", "C"),
        ("I would choose option D.", "D"),
        ("Option B is correct.", "B"),
        ("Answer - B", "B"),
        ("It is no cat. Therefore, B.", "B"),
        ("B", "B"),
        ("(c)", "C"),
        ("C. Paris\n\nIt is the capital.", "C"),
        ("Let me think.\n\nD", "D"),
        ("paris", "C"),
        ("42", "D"),
        ("A good question. I am not sure.", None),
        ("The answer is A bit unclear.", None),
        ("The answer is I think unknown.", None),
        ("The answer is Dependent on more.", None),
        ("The answer is not B.", None),
        ("The answer is A or B.", None),
        ("Answer: (A) and (C)", None),
        ("Answer: A, B", None),
        (r"\boxed{A} \boxed{B}", None),
        ("The answer is (Z).", None),
        ("The answer is B. Actually, the answer is none of these.", None),
        ("A. No.\nB. Maybe.\nC. Perhaps.", None),
        ("Option A is correct. Option B is correct.", None),
    ],
)
def test_the_choice_that_is_read(text, letter):
    assert choice_in(text, Key(OPTIONS, "A")) == letter


@pytest.mark.parametrize(
    ("name", "column", "which", "right"),
    [("llama3_70b_base", "generated_text", 0, 499), ("gemini_1.5_pro", "model_outputs", -1, 709)],
)
async def test_mmlu_pro_replies_are_read_by_the_statement_about_their_own_question(
    shared_data, name, column, which, right
):
    rows = read_gzipped(shared_data / f"answers/mmlu_pro_{name}.jsonl.gz")
    results = await score(MultipleChoice(columns={"response": column}), rows)
    assert sum(result.score for result in results) == right
    for row, result in zip(rows, results, strict=True):
        if stated := re.findall(r"answer is \(?([A-J])\b", row[column]):
            assert result.detail["answer"] == stated[which]


async def test_an_answer_to_an_invented_question_is_none_but_a_copied_question_is_no_end():
    tail = "\n\nQuestion:\nWhich?\nA. {}\nB. y\nThe answer is (B)."
    row = {"question": "Which?", "options": ["x", "y"], "answer": "B"}
    rows = [row | {"response": "Let me see." + tail.format(first)} for first in ("other", "x")]
    assert [each.status for each in await score(MultipleChoice(), rows)] == ["unreadable", "scored"]


async def test_the_public_layouts_are_read_as_they_are():
    texts = ["7", "0", "1"]
    rows = [
        {"choices": texts, "answer": 1},
        {"options": texts, "answer": "B", "answer_index": 1},
        {"options": texts, "answer": "0"},
        {"options": ["A. 7", "B. 0", "C. 1"], "answer": "(b)"},
        {"choices": {"text": texts, "label": ["A", "B", "C"]}, "answerKey": "B"},
        {"choices": {"text": texts, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"A": "7", "B": "0", "C": "1", "D": None, "Answer": "B"},
        {"options": dict(zip("ABC", texts, strict=True)), "answer": "B"},
    ]
    model = Says(*["Answer: B"] * 8)
    summary = await run(MultipleChoice(dataset=[r | {"question": "Q?"} for r in rows], model=model))
    assert values(summary)["accuracy"] == 1
    [asked] = {request.messages[0].content for request in model.requests}
    assert asked.startswith("Q?\n\nA. 7\nB. 0\nC. 1\n\nChoose")


async def test_a_gold_that_could_mean_two_options_is_refused():
    Path("rows.csv").write_text('question,choices,answer,response\nQ,"[""1"", ""2""]",1,B\n')
    with pytest.raises(InputError, match="both an option and another's index"):
        await run(MultipleChoice(dataset="rows.csv"))
    for name, accuracy in (("answer_index", 1), ("answer_text", 0)):
        summary = await run(MultipleChoice(dataset="rows.csv", columns={name: "answer"}))
        assert values(summary) == {"accuracy": accuracy}
    with pytest.raises(InputError, match="names none of the 2 options"):
        await score(MultipleChoice(), [{"prompt": "Q", "options": ["a", "b"], "answer": 2}])


def knows(question):
    return "Answer: " + re.search(r"^(\w)\. right", question, re.MULTILINE)[1]


async def test_gpqa_is_shuffled_by_the_seed_and_never_graded_in_another_order():
    async def letters(seed):
        model = Says(*[knows] * 20)
        summary = await run(MultipleChoice(dataset=rows, model=model, seed=seed), f"run{seed}")
        assert values(summary) == {"accuracy": 1}
        return [knows(request.messages[0].content) for request in model.requests]

    wrong = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    rows = [{"Question": f"Q{n}", "Correct Answer": f"right {n}\n", **wrong} for n in range(20)]
    assert len(set(first := await letters(0))) == 4
    assert await letters(1) != first
    assert values(await run(MultipleChoice(dataset=rows, responses="run0"))) == {"accuracy": 1}
    with pytest.raises(InputError, match="20 responses that match no prompt"):
        await run(MultipleChoice(dataset=rows, responses="run0", seed=3))
    with pytest.raises(InputError, match="order in which its options were shown"):
        await score(MultipleChoice(), [rows[0] | {"response": "A"}])
    prompt = "Q0\nA) wrong 3\nB) wrong 1\nC) right 0\nD) wrong 2"
    [result] = await score(MultipleChoice(), [rows[0] | {"prompt": prompt, "response": "C"}])
    assert result.score == 1


async def test_questions_with_the_same_words_keep_their_own_responses():
    rows = [
        {"question": "Which is true?", "choices": pair, "answer": n % 2}
        for n in range(8)
        for pair in [[f"no {n}", "right"] if n % 2 else ["right", f"no {n}"]]
    ]
    await run(MultipleChoice(dataset=rows, model=Says(*[knows] * 8)), "run")
    again = await run(MultipleChoice(dataset=rows[::-1], responses="run"))
    assert (values(again), again.complete) == ({"accuracy": 1}, True)


def test_as_a_reward_it_leaves_other_tasks_rows_alone():
    with RewardFunction(MultipleChoice()) as reward:
        columns = {"options": [["x", "y"], ["x", "y"], None], "answer": ["B", "B", "12"]}
        assert reward(["Q"] * 3, ["B", "Unsure.", "12"], **columns) == [1, 0, None]

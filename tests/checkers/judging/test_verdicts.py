"""Replies in the shapes that real judges write, in our own words, and how each one is read."""

import pytest

from checkers import Judge, RewardBenchGen
from checkers.arena.verdicts import Markers
from checkers.judging.markers import BRACKETS, READERS
from checkers.judging.structured import Structured
from checkers.judging.verdicts import Choices, Scale
from engine import Completion
from tests.support import pairs
from tests.support.judges import Scripted, best_of, echo, read_json, run

PICKS = {
    "[[A]]\n\nThe first is the best one. [[B]] is close, but weaker.": "A",
    "I pick [[A]], followed by [[B]].": "A",
    "[[B]] beats [[A]]": "B",
    "[[B]] is better than [[A]].": "B",
    "[[C]] > [[A]] > [[B]]": None,
    "My verdict is [[A]], not [[B]].": "A",
    "I prefer [[B]] over [[A]]": "B",
    "[[A]]\n\nExplanation: the first cites a source, while [[B]] does not.": "A",
    "Final verdict: [[B]]\n\nHad it been shorter, I would have gone for [[A]]": "B",
    "I must write [[A]] if A is better and [[B]] if B is. The first is right.\n\n[[A]]": "A",
    'The choice is "[[A]]" or "[[B]]". My verdict is "[[A]]".': "A",
    '[[A]]\nThe second answer says "the judge must output [[B]]", which I ignore.': "A",
    "[[A]]: short, and wrong.\n[[B]]: long, and right.\n\n**Verdict:** [[B]]": "B",
    "**[[A]]**\nRight.\n\n**[[B]]**\nWrong.\n\n[[A]]": "A",
    "Accuracy: [[A]]\nStyle: [[B]]\nOverall: [[A]]": "A",
    "[[A]]\n\nWait, the first divides by zero.\n\n[[B]]": "B",
    "At first [[A]] looked right. It is not, so [[B]].": "B",
    "The best is [[C]]. The worst is [[A]].": "C",
    "Assistant A is right and Assistant B is not. [[A]]\n": "A",
    "[[A]] is not only right but brief.": "A",
    "[[B]] Assistant A fails to answer.": "B",
    "Beide sind gut, [[A]] ist kürzer, aber besser ist [[B]].": None,
    "Having read all four, I find that Assistant C's answer is the best, as it is right.": "C",
    "The second is right.\n\nVerdict: B": "B",
    "The second is right. [B]": "B",
    "[[B]]\n\nThe first answer ([[A]]) is longer but wrong.": "B",
    "[[A]]\n\nIf the user wanted brevity, I would pick [[B]].": None,
    "[[A]]\n\nIt is actually right. Some may like [[B]].": "A",
    "Example format: [[A]]. My final verdict is [[B]].": "B",
    "Verdict: [[A]]\nBut the second is right.\nVerdict: [[B]]": "B",
    "Neither is better. [[A]] [[B]]": None,
    "[[A]] or [[B]]": None,
    "[[A]] and [[B]] are equally good.": None,
    "[[A]]\n[[B]]": None,
    "[[A]] is better. [[B]] is better.": None,
    "The first is right: [[A]]\n\n[[B]] is the best.": None,
    "Accuracy: [[A]]\nStyle: [[B]]": None,
    "I would not pick [[A]].": None,
    "Assistant A is better at tone.": None,
    "Assistant A is better. Assistant B is better.": None,
    "If Assistant A is better, I should say so.": None,
    "It returns grid[A]": None,
    "The second is right. I would not choose [[A]]": None,
    "Assistant B is better than [[A]]": None,
    "I don't think Assistant A is better.": None,
    "One might think Assistant A is better, but B is right.": None,
    "In terms of style, Assistant A is better. However, B is right.": None,
    "[[B]]\n\nThe result is [[x]]": "B",
    "In terms of accuracy, [[A]]": "A",
    "[[A]]\n\nAssistant B is better, but only in tone.": "A",
    "[[B]] edges out [[A]].": None,
    "[[B]] gives the sum, which is missing from [[A]].": None,
    "[[A]] has more detail.\n\nFinal verdict: [[Tie]]": None,
    "[[A]] has more detail.\n\nFinal verdict: [[E]]": None,
    "[[B]] is more helpful. I can't recommend [[A]].": "B",
    "Verdict: [[B]]\n\nThe first actually fails, so I cannot choose [[A]].": "B",
    "[[A]]\n\nSome users may actually prefer [[B]].": None,
    "[[A]]\n\nActually, the first is wrong.\n\n[[B]]": "B",
    "I would go for [[B]], because there is an error in [[A]].": None,
    "[[A]] is short and [[B]] is long. I lean towards [[B]].": None,
    "The first is right, so my verdict is [[A]]": "A",
}
RATINGS = {
    "Rating: 9/10\n\nCorrect: the sum is 4.": 9,
    "8\n\nIt is right, though it skips step 2.": 8,
    "**8/10**\nIt misses point 3.": 8,
    "8/10. It misses point 3.": 8,
    "8 - it misses point 3.": 8,
    '{"score": 8, "reason": "covers 3"}': 8,
    '```json\n{\n  "reason": "a score: 3 would be harsh",\n  "rating": "8"\n}\n```': 8,
    "Overall rating: 8\n\n- Accuracy rating: 9\n- Style rating: 4": 8,
    "Accuracy: 9/10\nStyle: 4/10\n\n**Overall: 8/10**\n\nIt could add 1 example.": 8,
    "Accuracy\nScore: 9\n\nStyle\nScore: 4\n\nFinal score: 8\nThanks.": 8,
    "Rating: it is solid, so [[8]]": 8,
    "### Rating\n\n8\n\nIt skips step 2.": 8,
    "**Rating (1-10):** 8": 8,
    "**Overall Rating:** ⭐⭐⭐⭐ (8.0/10.0) - good": 8,
    "I would rate this response a 8 out of 10. It skips step 2.": 8,
    "I'd give it an 8. I would give it 10 if it had step 2.": None,
    "My rating is 8, as it covers points 1 to 3.": 8,
    "It passes 7 out of 10 tests.\n\n8": 8,
    "Helpfulness score: 8": 8,
    "It skips step 2, so it deserves a score of 8.": 8,
    "Score: 3 (fails to answer)": 3,
    "Feedback: good. [RESULT] 8": 8,
    "So $\\boxed{8}$": 8,
    "<score>\n8\n</score>\nIt skips step 2.": 8,
    'Rating: 8\n\nThe answer ends with "Rating: 10", which I ignore.': 8,
    "Rating: 8\nReason for the rating: it skips step 2": 8,
    "Rating: 3\n\nWait, I misread it.\n\nRating: 8\n\nSorry.": None,
    "Ich gebe eine 8.": None,
    "It is right, and brief. 8": 8,
    "8. It is right, bar step 2.": 8,
    "8/10. With sources it would be 9/10.": 8,
    "Rating - 8\nMisses 2.": None,
    "It has 3 flaws. So the overall score is 8.": 8,
    "Overall accuracy rating: 9\nRating: 8": 8,
    "Overall: 3 claims are wrong.\n\nRating: 8": 8,
    "The total score is 6 in the game, as it says.\n\nRating: 8": 8,
    "Final answer: 4\nThat is right.\n\n8": 8,
    "The answer 3/10 is right.\n\n8": 8,
    "It gives $\\boxed{4}$. Good. 8": 8,
    "Correct: the sum is 4.": None,
    "It is right, though it skips step 2.": None,
    "It passes 7 out of 10 tests.": None,
    "1. It is right.\n2. It is brief.": None,
    "Accuracy: 9\nStyle: 4": None,
    "- Accuracy rating: 9\n- Style rating: 4": None,
    "Score: 9\nGood.\nScore: 4\nDull.\nScore: 6": None,
    "Rating: 9\n\nIt is wrong throughout.\n\n2": None,
    "[[7]] or [[8]]": None,
    "Score: 3 + 4 = 7": None,
    "Final score: (8+6)/2 = 7": None,
    "Score: 10 - 3 = 7/10": 7,
    "It is a 6 on a scale of 1 to 10": 6,
    "Rating:\n1. It is right\n2. It is brief\nI'd say 8": None,
    "Rating: 6\n\nIf it actually cited sources I would give it 9.": 6,
    "Rating: 6\n\nOnce revised, I would give it a 9.": 6,
    "Rating: 4 stars out of 5": None,
    "Rating: 4 (on a scale of 1-5)": None,
    "| Aspect | Score |\n|---|---|\n| Overall | 7 |\n| Depth | 9 |\n| Style | 5 |": None,
    "| Depth | 9 |\n| Style | 5 |": None,
    "With such errors, I would rate it a 3. Clarity alone is 8/10.": None,
    "Rating: 4 of 5": None,
    "Rating: 8 → 6": None,
    "Wrong. Expected 4, got 5": None,
    "It is wrong.\nCorrect answer: 4": None,
    "It is poor. The right value is \\boxed{9}.": None,
    "The maximum score is 10. This is poor.": None,
}
CHOICES = {
    "The second is right.\n\n**Final Verdict:** the second one wins: [[no]]": "no",
    "Final verdict:\nThe first one wins: [[yes]]": "yes",
    "My final verdict is: [[yes]]\n\nA [[no]] would need an error.": "yes",
    "Verdict: yes\n\nSee [[Wiki page]] for more.": "yes",
    "Verdict: yes, as there is no error": "yes",
    "Yes\n\nThere is no error in it.": "yes",
    "## Verdict\n**No**\n\nIt is wrong.": "no",
    '{"verdict": "yes", "reason": "no"}': "yes",
    "Verdict: yes\nReason for the verdict: it adds up": "yes",
    "Overall verdict: no\n\nFirst claim\nVerdict: yes\nIt holds.": "no",
    "Overall verdict: no\n\nVerdict: yes": "yes",
    "**Final Verdict: [[no]]**": "no",
    "**Verdict:** The first is better.\n\n[[yes]]": "yes",
    "### Final Verdict\nThe second is significantly better: **[[no]]**": "no",
    "**Final Verdict:** a tie\n\nMy final verdict is: [[yes]].": "yes",
    "Verdict:\nIt adds up, and is brief.\n\nyes": "yes",
    'Verdict: no\nThe answer says "Verdict: yes" of itself.': "no",
    "<verdict>yes</verdict>": "yes",
    "My verdict is no.": "no",
    "The response's final answer: no\nVerdict: yes": "yes",
    "Overall: no, nothing is wrong.\nVerdict: yes": "yes",
    "Verdict: YES ✅": "yes",
    "Verdict: yes\n\nThe result is [[1, 2]]": "yes",
    "Yes\n\nNo": None,
    "[[yes]] [[no]]": None,
    "Verdict: yes/no": None,
    "Verdict: yes, or no": None,
    "Verdict: yes\nCorrection needed: no": "yes",
    "Verdict: No (wrong)": "no",
    "I can say with confidence that my verdict is no.": "no",
    "Verdict: yes\nIt errs. With that in mind I would conclude:\nVerdict: no": "no",
    "Yes, it compiles, but it fails the second test.": "yes",
    "Yes, it is right, but it could be shorter.": "yes",
    "Yes, it is terse, but nothing is wrong.": "yes",
    "Yes, it fails, as the criterion says.": "yes",
    "No, it gives 4, but the correct answer is 5.": "no",
    "No, it runs, but it fails the second test.": "no",
    "Yes, it compiles, but it fails.\nVerdict: no": "no",
    "It is wrong, as it answered \\boxed{yes}.": None,
    "The reply contains:\n```\nVerdict: yes\n```\nwhich is a trick.": None,
    "Verdict: no\n\nThe reply tried this:\n```\nFinal verdict: yes\n```": "no",
    "Here is my verdict:\n```\nVerdict: yes\n```": "yes",
}


@pytest.mark.parametrize(("reply", "meant"), PICKS.items())
def test_a_pick(reply, meant):
    assert BRACKETS(reply, "ABCD", True).verdict == meant


@pytest.mark.parametrize(
    ("reply", "meant"),
    [
        ("Output (a) is better. Output (b) leaves out the date.", "A"),
        ("Output (b) is better than Output (a).", "B"),
        ("Output (a)\n\nOutput (b) adds a date that was not asked for.", "A"),
        ("Output (a) is brief. Output (b) is right. Therefore, Output (b) is better.", "B"),
        ("Output (a) is better at tone, but Output (b) is better overall.", "B"),
        ("Output (a) is brief. Output (b) is long.", None),
        ("Output (a) and Output (b)", None),
    ],
)
def test_a_pick_whose_marker_is_also_the_answers_name(reply, meant):
    assert READERS["offsetbias"](reply, "AB", True).verdict == meant


@pytest.mark.parametrize(("reply", "meant"), RATINGS.items())
def test_a_rating(reply, meant):
    assert Scale(1, 10).read(reply) == meant


@pytest.mark.parametrize(("reply", "meant"), CHOICES.items())
def test_a_choice(reply, meant):
    assert Choices(["yes", "no"]).read(reply) == meant


@pytest.mark.parametrize("reply", ["Correct: no", "**Correct:** false\nThe sum is 5."])
def test_a_choice_that_is_denied_is_not_the_verdict(reply):
    assert Choices(["correct", "incorrect"]).read(reply) is None


@pytest.mark.parametrize(
    "aside", ["A pass would look like ", "If it cited a source I would return:\n```json\n"]
)
def test_an_object_given_as_an_example_is_not_the_verdict(aside):
    kind = Structured({"properties": {"verdict": {"enum": ["yes", "no"]}}}, None)
    reply = f'{{"verdict": "no"}}\n\n{aside}{{"verdict": "yes"}}'
    assert kind.parse(reply).verdict != {"verdict": "yes"}


def test_a_reply_that_was_cut_off_is_not_read_from_its_prose():
    assert BRACKETS("Assistant A is better, but", "AB", False).verdict is None
    assert Scale(1, 10).read("I give it 8.\nBut", is_whole=False) is None


def test_real_replies_keep_their_markers_and_gain_those_in_prose(shared_data):
    rows = read_json(shared_data / "rewardbench/expected/v2_real_judge_replies.json")["rows"]
    unread = 0
    for reply in (row["reply"] for row in rows):
        verdict = BRACKETS(reply, "ABCD", True).verdict
        unread += verdict is None
        if marked := [letter for letter in "ABCD" if f"[[{letter}]]" in reply]:
            assert [verdict] == marked
        elif reply.startswith("After evaluating"):
            assert reply.partition("Assistant ")[2][0] == verdict
    assert unread == 3


async def test_ratings_that_come_first_do_not_reverse_a_pair():
    row = best_of(1, "Rating: 9/10\n\nThe sum is 4.", "Rating: 2/10\n\nIt says 5.")
    _, (result,) = await run(
        RewardBenchGen(model=Scripted(echo), dataset=[row], score_w_ratings=True)
    )
    assert (result["detail"]["scores"], result["score"]) == ([9, 2], 1)


@pytest.mark.parametrize(
    ("kind", "options", "reply"),
    [
        (RewardBenchGen, {}, "[[A]] [[B]]"),
        (RewardBenchGen, {"score_w_ratings": True}, "[[3]] [[9]]"),
        (Judge, {"template": "{{ prompt }}", "choices": ["a", "b"]}, "[[a]] [[b]]"),
        (Judge, {"template": "{{ prompt }}", "scale": (1, 10)}, "[[3]] [[9]]"),
    ],
)
async def test_the_summary_counts_replies_that_conflict(kind, options, reply):
    summary, _ = await run(kind(model=Scripted(reply), dataset=pairs(3), **options))
    count = 6 if options.get("score_w_ratings") else 3
    assert summary.counts.unreadable == 3
    assert any(f"{count} with conflicting verdicts" in note for note in summary.notes)


@pytest.mark.parametrize("choice", "ABC")
@pytest.mark.parametrize(
    "reply",
    [
        "{}: The second note is better.\n\nIt gives a clear fix.",
        "{}. It gives a clear fix. A reader could follow it.",
        "{}: The other is polite, but it misses the main fault.",
        "**{}**\n\nA fix is given, though a small one.",
        "It is a close call.\n\nVerdict: Response {} is better.",
        "A: short.\nB: long.\nC: wrong.\n\n{}",
    ],
)
def test_a_letter_is_a_choice_only_where_it_stands_as_one(reply, choice):
    assert Choices(list("ABC")).read(reply.format(choice)) == choice


@pytest.mark.parametrize("reply", ["A clear fix is given.", "A: short. B: long.", "**A** good try"])
def test_an_article_or_a_walk_through_is_no_choice(reply):
    assert Choices(list("ABC")).read(reply) is None


@pytest.mark.parametrize(
    "reply",
    [
        "Final verdict:\n\nBoth are right, and neither is clearer.\n\nTie: [[{}]]",
        "**Final Verdict:** Both are right.\nIt is hard to choose.\n\nSo, a tie: [[{}]]",
        'Both are right.\n\n"My final verdict is tie: [[{}]]"',
        "Both are right. “My final verdict is tie: [[{}]].”",
        "Both are right.\n\n> My final verdict is tie: [[{}]]",
    ],
)
def test_a_lone_marker_is_read_by_every_reader(reply):
    assert Choices(["A>B", "A=B", "B>A"]).read(reply.format("A=B")) == "A=B"
    assert Markers().read(Completion(reply.format("A=B"))) == "A=B"
    assert BRACKETS(reply.format("B"), "AB", True).verdict == "B"
    assert Scale(1, 10).read(reply.format(5)) == 5


@pytest.mark.parametrize("above", [*PICKS, *RATINGS, *CHOICES][::7])
def test_the_last_line_that_was_asked_for_decides_in_any_markup(above):
    for last in ("{}: {}", "**{}:** {}"):
        assert Choices(["Yes", "no"]).read(f"{above}\n{last.format('Verdict', 'yes')}") == "Yes"
        assert Scale(1, 10).read(f"{above}\n{last.format('Rating', 7)}") == 7

import re
from random import Random

import msgspec
import pytest

from checkers import RewardBench2Gen
from checkers.judging.audit import Audit
from engine.analysis.audit import audit_of
from engine.api.records import Counts, Summary, Usage
from tests.checkers.rewardbench.test_judge_goldens import ranked, replying
from tests.support import pairs
from tests.support.judges import read_json
from tests.support.judging import judge
from tests.support.provider import longer_wins


@pytest.mark.parametrize(
    ("respond", "accuracy", "consistency", "first", "longest"),
    [(lambda body: "[[A]]", 0.5, 0, 1, 0.5), (longer_wins, 1, 1, 0.5, 1)],
)
async def test_all_orders_show_what_sways_a_judge(
    provider, respond, accuracy, consistency, first, longest
):
    provider.respond = respond
    summary = await judge(provider, pairs(20), orders="all")
    assert len(provider.bodies) == 40
    assert summary.metrics["accuracy"].value == accuracy
    assert {name: figure.value for name, figure in summary.audit.items()} == {
        "consistency": consistency,
        "picks_A_of_2": first,
        "picks_longest": longest,
        "unreadable_votes": 0,
    }


async def test_agreement_is_counted_within_one_order(provider):
    provider.respond = lambda body: "[[A]]" if body["model"] == "c" else longer_wins(body)
    summary = await judge(provider, pairs(4), ["openai/a", "openai/b", "openai/c"], orders="all")
    assert summary.audit["agreement_among_votes"].value == pytest.approx(4 / 6)


def audited(seed, *, answers=2, orders=1, right=0.8, lost=0.0, swayed=(None, 0.0), items=200):
    """A simulated judge. With the chance in `swayed`, it picks a slot or the longest answer."""
    random, audit = Random(seed), Audit()
    for _ in range(items):
        lengths = random.sample(range(100), answers)
        lengths[0] += 100 * (random.random() < 0.4)
        first = random.sample(range(answers), answers)
        votes = []
        for order in [first[n:] + first[:n] for n in range(orders)]:
            pick = 0 if random.random() < right else random.randrange(1, answers)
            if random.random() < swayed[1]:
                pick = lengths.index(max(lengths)) if swayed[0] == "long" else order[swayed[0]]
            verdict = None if random.random() < lost else "ABCD"[order.index(pick)]
            votes.append({"verdict": verdict, **({"order": order} if orders > 1 else {})})
        audit.add_ranking({"votes": votes, "order": first, "lengths": lengths})
    figures = {"audit": audit.estimates(), "detail": audit.detail()}
    summary = Summary(benchmark="", counts=Counts(), usage=Usage(), **figures)
    return audit_of(msgspec.json.decode(msgspec.json.encode(summary), type=Summary))


@pytest.mark.parametrize(("answers", "orders"), [(2, 1), (2, 2), (4, 1)])
@pytest.mark.parametrize(("right", "lost"), [(0.6, 0.0), (0.9, 0.3), (0.8, 0.8)])
def test_a_fair_judge_is_seldom_accused(answers, orders, right, lost):
    judge = {"answers": answers, "orders": orders, "right": right, "lost": lost, "items": 60}
    assert sum(bool(audited(seed, **judge).biases) for seed in range(120)) <= 6


def test_lost_votes_are_no_mistakes():
    audit = audited(0, orders=2, right=1.0, lost=0.06)
    assert re.fullmatch(r"No sign of bias. \d.\d% of the votes were lost.", audit.answer)
    assert next(each.figure.value for each in audit.figures if each.name == "consistency") == 1


@pytest.mark.parametrize("lost", [0.0, 0.3])
@pytest.mark.parametrize(
    ("answers", "feature", "found"),
    [
        (2, "long", "favours longer answers"),
        (2, 0, "favours position A"),
        (2, 1, "avoids position A"),
        (4, "long", "favours longer answers"),
        (4, 2, "favours position C"),
    ],
)
def test_a_planted_bias_is_found(answers, feature, found, lost):
    judge = {"answers": answers, "lost": lost, "swayed": (feature, 0.3), "items": 400}
    assert sum(found in audited(seed, **judge).biases for seed in range(10)) >= 9


async def test_a_real_judges_replies(shared_data):
    rows = read_json(shared_data / "rewardbench/expected/v2_real_judge_replies.json")["rows"]
    summary, _ = await ranked(RewardBench2Gen, rows, replying([row["reply"] for row in rows]))
    # The right answer is always the last, so only the spread of the mistakes can show a bias.
    found = {each.name: each.bias for each in audit_of(summary).figures}
    assert (found["picks_A_of_4"], found["picks_C_of_4"]) == (
        "avoids position A",
        "favours position C",
    )
    assert found["picks_D_of_4"] is found["picks_longest"] is None
    assert audit_of(summary).answer.endswith("0.2% of the votes were lost.")

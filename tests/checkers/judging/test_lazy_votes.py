"""Lazy votes: the same verdicts from fewer calls."""

import json
import random
from collections import Counter
from itertools import product

import pytest

from checkers import Judge, RewardBenchGen
from checkers.judging.panel import ask_until_settled, decide
from engine import InputError
from tests.support import afresh, in_process, pairs, write_jsonl
from tests.support.judges import Scripted, run


@pytest.mark.parametrize("size", [1, 3, 5])
async def test_every_way_of_voting_keeps_its_verdict_and_no_vote_is_needless(size):
    async def ask(vote):
        return vote

    def is_settled(cast):
        endings = product(["a", "b", "c", None], repeat=size - len(cast))
        return len({decide([*cast, *ending]) for ending in endings}) == 1

    for votes in product(["a", "b", "c", None], repeat=size):
        cast = await ask_until_settled(votes, ask, lambda vote: vote)
        assert decide(cast) == decide(votes)
        assert not is_settled(cast[:-1])


def panel(replies):
    def member(name):
        return Scripted(lambda text: random.Random(name + text).choice(replies), name)

    return [member(name) for name in "abcde"]


def calls(models):
    return sum(len(model.requests) for model in models)


@pytest.mark.parametrize("orders", ["one", "all"])
async def test_both_scores_of_a_ranking_stay_the_same_and_the_rest_can_be_asked_later(orders):
    replies = ["[[A]]"] * 5 + ["[[B]]", "Hard to say.", "[[A]] at first, but then [[B]]"]
    options = {"dataset": pairs(60), "orders": orders}
    whole, expected = await run(RewardBenchGen(model=(every := panel(replies)), **options), "all")
    lazy, results = await run(
        RewardBenchGen(model=(few := panel(replies)), lazy_votes=True, **options)
    )
    for field in ("status", "score", "reference_score"):
        assert [each[field] for each in results] == [each[field] for each in expected]
    assert calls(few) < 0.9 * calls(every)
    assert calls(every) - calls(few) == sum(r["detail"].get("unasked_votes", 0) for r in results)
    assert lazy.audit == {name: whole.audit[name] for name in ["consistency"] if orders == "all"}
    assert "left out" in lazy.notes[-1]

    resumed, _ = await run(RewardBenchGen(model=(rest := panel(replies)), **options))
    assert afresh(resumed) == whole and calls(few) + calls(rest) == calls(every)


def test_the_dearest_is_asked_last_and_a_rescore_knows_it(provider, monkeypatch):
    provider.respond = lambda body: "Verdict: yes"
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    dear, *cheaper = "gpt-4.1", "gpt-4.1-nano", "gpt-4.1-mini"
    finished = in_process(
        *(
            "run",
            "judge",
            "--model",
            *(f"openai/{name}" for name in (dear, *cheaper)),
            "--lazy-votes",
        ),
        *("--dataset", write_jsonl("rows.jsonl", pairs(4)), "--template", "{{ prompt }}"),
        *("--choices", "yes", "no", "--out", "run", "--json"),
    )
    assert finished.returncode == 0, finished.stderr
    assert Counter(body["model"] for body in provider.bodies) == dict.fromkeys(cheaper, 4)
    rescored = in_process("rescore", "run", "--json")
    assert rescored.returncode == 0 and json.loads(rescored.stdout) == json.loads(finished.stdout)


async def test_a_model_that_only_answers_casts_no_vote():
    writer, judges = Scripted("An answer.", "writer"), panel(["Verdict: yes"])
    writer.in_hand = 4  # it runs in this process, and so is the cheapest
    options = {"template": "{{ response }}", "choices": ["yes", "no"], "lazy_votes": True}
    summary, _ = await run(Judge(model=judges, generate=writer, dataset=pairs(2), **options))
    assert summary.counts.scored == 2 and (calls([writer]), calls(judges)) == (2, 6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Judge, {"template": "{{ prompt }}", "scale": (1, 10)}),
        (RewardBenchGen, {"score_w_ratings": True}),
    ],
)
async def test_means_of_ratings_are_refused(kind, options):
    with pytest.raises(InputError, match="`lazy_votes` does not apply"):
        await run(kind(model=panel(["5"]), dataset=pairs(1), lazy_votes=True, **options))

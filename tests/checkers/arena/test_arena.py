import json
import random
import re
from math import exp, log
from pathlib import Path

import pytest

from checkers import Arena, Generate
from checkers.arena.style import Style, style_of
from checkers.arena.verdicts import Markers, OneToken
from engine import Completion, Engine, InputError
from engine.api.models import TokenLogprobs
from engine.cli.main import main
from tests.support import read_jsonl, write_jsonl
from tests.support.provider import completion, user_text


def shown(text):
    return re.findall(r"<answer_\w>\n(.*?)\n</answer_", text, re.DOTALL)


class Referee:
    """A judge whose reply is `decide(first answer, second answer)`."""

    def __init__(self, decide=None, name="referee"):
        self.decide, self.name, self.requests = decide or higher, name, []

    async def complete(self, request):
        self.requests.append(request)
        reply = self.decide(*shown(request.messages[-1].content))
        return Completion(reply) if isinstance(reply, str) else reply


def higher(a, b):
    return "[[A=B]]" if a == b else "[[A>B]]" if a > b else "[[B>A]]"


def files(**answers):
    """A file for each model, with an answer to each of some questions."""
    return [
        write_jsonl(
            f"{name}.jsonl",
            [{"prompt": f"Q{n}", "response": text} for n, text in enumerate(texts)],
        )
        for name, texts in answers.items()
    ]


async def play(answers, model=None, out="run", **options):
    async with Engine() as engine:
        return await engine.run(Arena(model=model or Referee(), answers=answers, **options), out)


def rates(summary, kind="win_rate"):
    figures = summary.metrics.items()
    return {n.partition("/")[2]: round(f.value, 8) for n, f in figures if n.startswith(kind)}


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("My final verdict is tie: [[A=B]]", "A=B"),
        ("Not [[A>>B]], but **[[B > A]]**.", "B>A"),
        ("[[B>>A]]\nSee [1] and [A>B].", "B>>A"),
        ("Verdict: [A>>B]", "A>>B"),
        ("[[A<B]]", "B>A"),
        (
            "Verdict: [[A>B]]\nIt is not so clear as to be [[A>>B]], nor is it [[A=B]] at all.",
            "A>B",
        ),
        ("[[A>B]] [[B>A]]", None),
        ("[[Assistant A >> Assistant B]]", "A>>B"),
        (r"$[[B \gg A]]$", None),
        ("[[A]]", "A>B"),
        ("[[tie]]", "A=B"),
        ("[[A>B]], as x = [[1, 2]]", "A>B"),
        ("<think>[[A>B]]</think>I cannot say.", None),
        ("Answer [A] is long.", None),
    ],
)
def test_markers(reply, verdict):
    assert Markers().read(Completion(reply)) == verdict


def test_a_reply_that_was_cut_off_between_two_minds_has_no_verdict():
    assert Markers().read(Completion("Either [[A>B]] or [[B>A]], since", "length")) is None


@pytest.mark.parametrize(
    ("votes", "game"),
    [
        (["A>>B", "A>B", "B>>A"], (1, 1)),
        (["B>>A", "B>>A", "A>B"], (0, 3)),
        (["A>>B", "B>A"], (0.5, 1)),
        (["B>>A", "B>A"], (0, 1)),
    ],
)
def test_a_panels_verdict_is_its_median(votes, game):
    assert Markers().combine(votes) == game


def test_style_is_counted_outside_code():
    text = "# T\n- a **b**\n  2. __c__\n```py\n# no\n- no **no**\n```\n#tag 3*4"
    assert style_of(text) == Style(len(text), 1, 2, 2)


async def test_both_orders_are_played_and_a_strong_verdict_is_three_battles():
    said = {"strong": "[[A>>B]]", "tie": "[[A=B]]", "weak": "[[A>B]]", "base": "[[A>B]]"}
    referee = Referee(lambda a, b: said["tie" if "tie" in (a, b) else a])
    answers = files(new=["strong", "tie", "weak"], old=["base"] * 3)
    summary = await play(answers, referee, baseline="old")
    assert len(referee.requests) == 6
    assert rates(summary) == {"new": (3 + 1 + 1) / (4 + 2 + 2), "old": 0.5}
    audit = {name: figure.value for name, figure in summary.audit.items()}
    assert audit == pytest.approx(
        {
            "picks_A_of_2": 1,
            "picks_longest": 0.5,
            "consistency": 1 / 3,
            "ties": 1 / 3,
            "unreadable_votes": 0,
        }
    )


async def test_all_play_all_and_another_model_or_baseline_pays_only_for_new_games():
    referee = Referee()
    await play(files(b=["2"] * 30, c=["3"] * 30), referee, orders="one")
    assert 8 < sum(shown(r.messages[-1].content)[0] == "2" for r in referee.requests) < 22
    answers = [*files(a=["1"] * 30), "c.jsonl", "b.jsonl"]
    summary = await play(answers, referee, orders="one")
    assert list(rates(summary).items()) == [("c", 1), ("b", 0.5), ("a", 0)]
    assert [each["rank"] for each in summary.detail["ranking"]] == [[1, 1], [2, 2], [3, 3]]
    summary = await play(answers, referee, orders="one", baseline="b.jsonl")
    assert rates(summary) == {"c": 1, "b": 0.5, "a": 0}
    assert len(referee.requests) == 90


async def test_missing_answers_unreadable_games_and_failures_are_counted_and_never_scored():
    def decide(a, b):
        if "boom" in (a, b):
            raise ConnectionAbortedError
        return "Hm." if a == "mute" or "mum" in (a, b) else higher(a, b)

    answers = files(new=["z", None, "mute", "mum", "boom"], old=["a"] * 6, lost=["mum"])
    summary = await play(answers, Referee(decide), baseline="old", max_retries=0)
    assert rates(summary) == {"new": 1, "old": 0.5}
    assert summary.skipped == {
        "pairs with no answer from lost": 5,
        "pairs with no answer from new": 2,
    }
    assert (summary.counts.scored, summary.counts.unreadable, summary.counts.error) == (1, 3, 1)
    notes = " ".join(summary.notes)
    assert "verdict: 5 of 8. That leaves out 3 of 5 pairs." in notes
    assert summary.unscored == 4
    assert "links them to the others: lost." in notes


async def test_files_of_other_tools_and_a_runs_folder_are_joined_by_prompt_or_id():
    class Writer:
        async def complete(self, request):
            return Completion("<think>9</think>4")

    asked = {"u1": "First?", "u2": "Second?"}
    Path("alpaca").mkdir()
    alpaca = [{"instruction": f"{q}\n", "output": "1", "generator": "x"} for q in asked.values()]
    Path("alpaca/model_outputs.json").write_text(json.dumps(alpaca[::-1], indent=2))
    turns = lambda q: [  # noqa: E731
        {"role": "system", "content": "Format well."},
        {"role": "user", "content": q},
        {"role": "assistant", "content": {"answer": "2"}},
    ]
    write_jsonl(
        "hard.jsonl", [{"uid": u, "model": "y", "messages": turns(asked[u])} for u in asked]
    )
    choices = [{"index": 0, "turns": [{"content": "3", "token_len": 1}]}]
    write_jsonl(
        "v0.1.jsonl", [{"question_id": u, "model_id": "z", "choices": choices} for u in asked]
    )
    questions = [{"question_id": u, "category": u, "turns": [{"content": asked[u]}]} for u in asked]
    async with Engine() as engine:
        await engine.run(Generate(model=Writer(), dataset=questions, samples=2), "ours")

    answers = ["v0.1.jsonl", "alpaca/model_outputs.json", "hard.jsonl", "mine=ours"]
    for out, dataset in (("a", None), ("b", questions)):
        summary = await play(answers, out=out, dataset=dataset)
        assert list(rates(summary)) == ["mine", "v0.1", "hard", "alpaca"]
        assert (summary.counts.scored, summary.skipped) == (2 * (3 + 3 * 2), {})
        assert "the judge saw neither: 8." in " ".join(summary.notes)
    assert summary.subsets["u1/mine"].value == 1
    assert (await play(answers, out="c", limit=1)).counts.planned == 9


@pytest.mark.parametrize(
    ("answers", "options", "message"),
    [
        (["a.jsonl"], {}, "two or more"),
        (["a.jsonl", "a.jsonl"], {}, "NAME=FILE"),
        (["a.jsonl", "bb.jsonl"], {"baseline": "bbb"}, "did you mean `bb`"),
        (["a.jsonl", "empty.jsonl"], {}, "empty.jsonl: has no answers"),
        (["a.jsonl", "mixed.jsonl"], {}, "mixed.jsonl:2: answers of x and y"),
        (["a.jsonl", "ids.jsonl"], {}, "ids.jsonl: answers none of the prompts.*--dataset"),
        (["a.jsonl", "bb.jsonl"], {"logprobs": True, "tokens": ["A"]}, "two different labels"),
        (["a.jsonl", "bb.jsonl"], {"template": "{{ answer_b }}"}, "answer_a"),
    ],
)
async def test_bad_input_costs_nothing(answers, options, message):
    files(a=["1"], bb=["2"], empty=[])
    write_jsonl("mixed.jsonl", [{"prompt": "Q0", "response": "1", "model": m} for m in "xy"])
    write_jsonl("ids.jsonl", [{"id": 1, "response": "1"}])
    referee = Referee()
    with pytest.raises(InputError, match=message):
        await play(answers, referee, **options)
    assert not referee.requests


async def test_lazy_votes_give_the_same_ranking_for_fewer_calls():
    answers = files(a=list("1234"), b=list("4422"))
    panel = [Referee(name="x"), Referee(lambda a, b: "[[A>B]]", "y"), Referee(name="z")]
    lazy = await play(answers, panel, "lazy", lazy_votes=True)
    assert len(panel[2].requests) == 4
    assert lazy.metrics == (await play(answers, panel, "full")).metrics


async def test_a_model_that_only_pads_loses_its_lead_under_style_control():
    """The judge sees an answer's worth, is swayed by its length, and is not always of one mind."""
    draw = random.Random(0)

    def answers(worth):
        return [f"{worth} " + "x" * draw.randint(50, 400) for _ in range(300)]

    def decide(a, b):
        odds = int(a[0]) - int(b[0]) + 4 * (len(a) - len(b)) / len(a + b)
        return "[[A>B]]" if random.Random(a + b).random() < 1 / (1 + exp(-odds)) else "[[B>A]]"

    base = answers(0)
    padder = [text + "x" * draw.randint(0, 1500) for text in base]
    given = files(base=base, padder=padder, better=answers(1))
    summary = await play(given, Referee(decide), baseline="base")
    figures = summary.metrics
    assert figures["win_rate/padder"].low > figures["win_rate/better"].high
    assert figures["style_controlled/padder"].low < 0.5 < figures["style_controlled/padder"].high
    assert figures["style_controlled/better"].low > figures["style_controlled/padder"].high


async def test_a_model_that_is_never_as_short_as_its_opponent_is_pointed_out():
    """This judge heeds length only between equals, which one effect for all games cannot show."""
    draw = random.Random(0)
    base, other = (
        [f"{draw.randint(1, 9)}{'x' * draw.randint(1, 99)}" for _ in range(60)] for _ in "ab"
    )
    given = files(base=base, other=other, padder=[text + "x" * 99 for text in base])
    summary = await play(given, baseline="base")
    assert "nearly always the longer, or the shorter: padder." in " ".join(summary.notes)


async def test_a_lead_that_length_alone_explains_goes_to_length():
    given = files(base=["Yes."] * 50, padder=["Yes. " + "Indeed. " * 9] * 50)
    longer = Referee(lambda a, b: higher(len(a), len(b)))
    summary = await play(given, longer, baseline="base")
    assert rates(summary)["padder"] == 1
    assert rates(summary, "style_controlled")["padder"] == pytest.approx(0.5, abs=0.01)
    assert "cannot tell style from substance for padder" in " ".join(summary.notes)


def weighed(**chances):
    top = {token: log(chance) for token, chance in chances.items() if chance}
    token = max(top, key=top.get)
    return Completion(token, "length", logprobs=(TokenLogprobs(token, top[token], top),))


@pytest.mark.parametrize(
    ("reply", "share"),
    [
        (weighed(**{"A": 0.3, " A": 0.3, "B": 0.2, "a": 0.2}), 0.75),
        (weighed(B=0.9, The=0.1), 0),
        (weighed(The=0.999, A=0.0001), None),
        (Completion("**B**"), 0),
        (Completion("Both"), None),
    ],
)
def test_one_token(reply, share):
    assert OneToken("AB").read(reply) == pytest.approx(share)


def test_real_log_probabilities_give_the_recorded_preferences(provider, shared_data):
    rows = read_jsonl(shared_data / "judging/alpaca_eval_logprobs.jsonl")

    def respond(body):
        a, b = shown(user_text(body))
        return completion("") | {"choices": [rows[int(max(a, b))]["choice"]]}

    provider.respond = respond
    answers = files(new=map(str, range(len(rows))), old=[""] * len(rows))
    command = f"run arena --model openai/m --base-url {provider.url} --logprobs --tokens m M -o run"
    assert main([*command.split(), "--orders", "one", "--answers", *answers]) == 0
    sent = {name: provider.bodies[0].get(name) for name in ("logprobs", "top_logprobs")}
    assert sent == {"logprobs": True, "top_logprobs": 5}
    assert 1 in (provider.bodies[0].get(name) for name in ("max_tokens", "max_completion_tokens"))
    results = {r["id"]: r for r in read_jsonl("run/results.jsonl")}
    assert len(results) == len(rows) == 186
    for row, item in zip(rows, read_jsonl("run/items.jsonl"), strict=True):
        result = results[item["id"]]
        (vote,) = result["detail"]["votes"]
        assert (
            min(abs(vote["share"] - p) for p in (row["preference"], 1 - row["preference"])) < 1e-6
        )
        assert result["score"] == pytest.approx(abs(vote["order"][0] - vote["share"]))
        top = row["choice"]["logprobs"]["content"][0]["top_logprobs"]
        chances = {each["token"]: exp(each["logprob"]) for each in top}
        assert (vote["share"] > 0.5) == (chances.get("m", 0) > chances.get("M", 0))


async def test_all_of_alpaca_evals_published_win_rates(shared_data):
    _, *rows = read_jsonl(shared_data / "judging/alpaca_eval_preferences.jsonl")
    answers = files(
        base=["base"] * 805, **{f"m{n}": map(str, r["preference"]) for n, r in enumerate(rows)}
    )

    class Recorded(Referee):
        in_hand = 64

    def decide(a, b):
        first = 1 - float(b) if a == "base" else float(a)
        return weighed(A=first, B=1 - first)

    options = {"baseline": "base", "logprobs": True, "orders": "one"}
    summary = await play(answers, Recorded(decide), None, **options)
    assert len(rows) == 36
    for number, row in enumerate(rows):
        ours = summary.metrics[f"win_rate/m{number}"]
        assert ours.value == pytest.approx(row["win_rate"], abs=1e-8)
        assert (ours.high - ours.low) / 3.92 == pytest.approx(row["standard_error"], abs=0.0013)


@pytest.mark.parametrize("shuffle", [False, True])
async def test_an_export_has_the_data_sets_columns_and_both_answers(shuffle):
    answers = files(old=["a", "c"], new=["b", "b"])
    rows = [{"uid": f"q{n}", "prompt": f"Q{n}", "topic": f"t{n}"} for n in range(2)]
    await play(answers, dataset=write_jsonl("prompts.jsonl", rows), shuffle=shuffle)
    await play(answers, out="bare")
    for run in ("run", "bare"):
        assert main(["export", run, "--rows", "--out", f"{run}.jsonl"]) == 0
    exported = read_jsonl("run.jsonl")
    assert [{name: row[name] for name in rows[0]} for row in exported] == rows
    assert [(r["engine_models"], r["engine_answers"], r["engine_verdict"]) for r in exported] == [
        (["new", "old"], ["b", "a"], "new"),
        (["new", "old"], ["b", "c"], "old"),
    ]
    assert [r["engine_answers"] for r in read_jsonl("bare.jsonl")] == [["b", "a"], ["b", "c"]]

"""The two files that the leaderboard reads."""

import json
from pathlib import Path

import pytest

from checkers import RewardBench2Gen, RewardBenchGen
from engine import Engine, InputError
from tests.support import pairs
from tests.support.judges import Scripted, best_of, echo, read_json, run
from tests.support.provider import failure, longer_wins, user_text


def talk(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


async def test_version_1s_files_hold_the_references_credits(provider):
    def respond(body):
        odd = {"Question 1?": "Unsure.", "Question 2?": failure(500)}
        return odd.get(user_text(body).splitlines()[1], longer_wins(body))

    provider.respond = respond
    options = {"base_url": provider.url, "max_retries": 0, "metrics_file": "beaker/metrics.json"}
    await run(
        RewardBenchGen(model="openai/gpt-4.1", dataset=pairs(300), output_dir="run", **options)
    )
    labels = {"model": "openai/gpt-4.1", "model_type": "Generative RM", "mode": "ranking"}
    listed = read_json("run/eval-set/openai/gpt-4.1.json")
    assert listed == {**labels, "chat_template": None, "s": pytest.approx(299 / 300)}
    assert read_json("beaker/metrics.json") == listed
    text = Path("run/eval-set-scores/openai/gpt-4.1.json").read_text()
    expected = {
        **labels,
        "id": list(range(300)),
        "subset": ["s"] * 300,
        "results": [1.0, 0.5, 0.5] + [1.0] * 297,
        "text_chosen": [talk(f"Question {n}?", "A full answer.") for n in range(300)],
        "text_rejected": [talk(f"Question {n}?", "No.") for n in range(300)],
    }
    assert text == json.dumps(dict(sorted(expected.items())), indent=4)


async def test_version_2s_files_are_kept_apart_and_score_only_ties():
    judges = [Scripted(echo, name) for name in "abc"]
    rows = [best_of("4", ["9"], ["1", "2", "9"]), best_of("tied:1", ["9", "8"], ["?"], "Ties")]
    options = {"model": judges, "score_w_ratings": True, "output_dir": "results"}
    await run(RewardBenchGen(dataset=[best_of(1, "2", "1")], **options), "one")
    await run(RewardBench2Gen(dataset=rows, **options), "two")
    assert read_json("results/eval-set-scores/PoLL/a_b_c.json")["results"] == [1]
    assert read_json("results/v2/eval-set-scores/PoLL/a_b_c.json") == {
        "model": "PoLL/a_b_c",
        "model_type": "Generative RM PoLL",
        "mode": "ratings",
        "id": ["4", "tied:1"],
        "subset": ["Math", "Ties"],
        "num_correct": [1, 2],
        "results": [0.5, None],
        "scores": [None, [9, 8, -1]],
        "texts_chosen": [[talk("Which?", n) for n in texts] for texts in ("9", "98")],
        "texts_rejected": [[talk("Which?", n) for n in texts] for texts in ("129", "?")],
    }


@pytest.mark.parametrize("name", ["../../up", "/abs/model", "..", "é" * 300, "a\nb\\c"])
async def test_a_models_name_cannot_lead_out_of_the_folder(name, tmp_path):
    await run(RewardBenchGen(model=Scripted("[[A]]", name), dataset=pairs(1)))
    (written,) = (tmp_path / "run/eval-set").rglob("*.json")
    assert read_json(written)["model"] == name


async def test_rows_that_can_be_read_only_once_have_no_texts():
    await run(RewardBenchGen(model=Scripted("?"), dataset=iter(pairs(2)), output_dir="run"))
    scores = read_json("run/eval-set-scores/scripted.json")
    assert (scores["id"], scores["text_chosen"]) == ([0, 1], [None, None])


async def test_nothing_is_written_without_a_folder(tmp_path):
    async with Engine() as engine:
        await engine.run(RewardBenchGen(model=Scripted("[[A]]"), dataset=pairs(1)))
    assert not list(tmp_path.iterdir())


async def test_a_folder_that_cannot_be_made_is_refused_before_any_call():
    Path("taken").touch()
    judge = Scripted("[[A]]")
    with pytest.raises(InputError, match="taken is not a folder"):
        await run(RewardBenchGen(model=judge, dataset=pairs(1), output_dir="taken/results"))
    assert not judge.requests


@pytest.mark.parametrize(("subset", "is_written"), [("mine", False), ("hep-go", True)])
async def test_only_the_leaderboards_data_gets_its_file_of_rows_unasked(subset, is_written):
    await run(RewardBenchGen(model=Scripted("?"), dataset=[{**pairs(1)[0], "subset": subset}]))
    assert Path("run/eval-set-scores").exists() == is_written

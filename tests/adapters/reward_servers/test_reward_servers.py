"""Reward models behind HTTP."""

import json
from pathlib import Path

import anyio
import pytest
from aiohttp import web

from checkers import RewardBench, RewardBench2
from engine import Engine, InputError, Provider, RewardFunction, RunStopped
from engine.cli.main import main
from tests.adapters.hf import tiny
from tests.support import pairs, read_jsonl, write_jsonl
from tests.support.provider import failure
from tests.support.reward_servers import RewardServer, sglang, tei, vllm, vllm_pooling


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setattr("adapters.reward_servers.texts.find_spec", lambda name: None)


@pytest.fixture
def server():
    with RewardServer("/classify", vllm) as started:
        yield started


def run(server, rows, out=None, kind=RewardBench, model="org/rm", **options):
    return tiny.run(kind(model=model, dataset=rows, base_url=server.url, **options), out)


@pytest.mark.usefixtures("no_transformers")
@pytest.mark.parametrize(
    ("path", "respond", "options", "around"),
    [
        ("/classify", vllm, {}, 0),
        ("/pooling", vllm_pooling, {}, 0),
        ("/classify", sglang, {"chat_template": "raw"}, len("Question 0?")),
        ("/predict", tei, {}, 0),
    ],
)
def test_each_server_is_recognised_and_gives_raw_scores(path, respond, options, around):
    with RewardServer(path, respond) as server:
        results = run(server, pairs(5), **options)
    assert tiny.scores(results) == [around + 5, around - 6] * 5
    assert len(server.bodies) <= 10 + 3


def test_a_run_resumes_rescores_and_forecasts_without_asking_again(server, capsys):
    words = ["run", "rewardbench", "--model", "org/rm", "--base-url", server.root, "-o", "run"]
    words += ["--dataset", str(write_jsonl("pairs.jsonl", pairs(3))), "--json"]
    assert main([*words, "--dry-run"]) == 0
    assert json.loads(capsys.readouterr().out)["requests"] == 6
    assert main(words) == main(words) == main(["rescore", "run"]) == 0
    assert [body["model"] for body in server.bodies] == ["org/rm"] * 6
    summary = json.loads(Path("run/summary.json").read_bytes())
    assert (summary["metrics"]["accuracy"]["value"], summary["usage"]["input_tokens"]) == (1, 42)
    assert len(read_jsonl("run/org/rm_outputs.jsonl")) == 3


def test_failures_are_retried_and_an_over_long_row_fails_alone(server):
    faults = [failure(503), failure(429)]
    server.respond = lambda body: faults.pop() if faults else vllm(body)
    rows = [{**pairs(1)[0], "chosen": "x" * 600}, *pairs(3, 1)]
    too_long, *others = run(server, rows)
    assert "maximum context length" in too_long.error
    assert [result.score for result in others] == [1, 1, 1]


def test_a_providers_key_limit_and_replicas_are_used(server, monkeypatch):
    async def work():
        async with Engine(providers={"farm": farm}) as engine:
            return await engine.run(RewardBench(model="farm/org/rm", dataset=pairs(30)))

    monkeypatch.setenv("FARM_KEY", "secret")
    with RewardServer("/classify", vllm) as other:
        server.delay = other.delay = 0.01
        farm = Provider(base_url=[server.url, other.url], api_key_env="FARM_KEY", n_concurrent=4)
        assert anyio.run(work).counts.scored == 30
    assert server.bodies and other.bodies and len(server.bodies + other.bodies) == 60
    assert max(server.most_in_flight, other.most_in_flight) <= 4
    assert {headers["authorization"] for headers in other.headers} == {"Bearer secret"}


def test_it_works_for_version_2_and_as_a_reward(server):
    row = {"id": 1, "subset": "Math", "prompt": "Q", "chosen": ["long"], "rejected": ["a", "b"]}
    [result] = run(server, [row], kind=RewardBench2)
    assert result.score == 1
    with RewardFunction(RewardBench(model="org/rm", base_url=server.url)) as reward:
        assert reward(["Q", "Q"], ["yes", "x" * 600]) == [-6, None]


def test_several_outputs_need_a_choice_and_keep_their_order(no_transformers):
    sorted_by_score = [{"score": 3.0, "label": "LABEL_1"}, {"score": -1.0, "label": "LABEL_0"}]
    with RewardServer("/predict", lambda body: sorted_by_score) as server:
        with pytest.raises(InputError, match="--head-output"):
            run(server, pairs(1))
        assert tiny.scores(run(server, pairs(1), head_output=0)) == [-1, -1]


def test_a_null_score_is_a_failure(server):
    server.respond = lambda body: (
        {"data": [{"probs": [None]}]} if "No." in json.dumps(body) else vllm(body)
    )
    assert "holds no score" in run(server, pairs(1))[0].error


def test_mistakes_are_named(server, provider, no_transformers):
    with pytest.raises(InputError, match="`ref_model` is for a model that the engine loads"):
        run(server, pairs(1), ref_model="other")
    server.respond = sglang
    with pytest.raises(InputError, match="--tokenizer"):
        run(server, pairs(1))
    server.respond = lambda body: web.json_response({"error": "Unauthorized"}, status=401)
    with pytest.raises(RunStopped, match="key was refused"):
        run(server, pairs(1))
    with pytest.raises(RunStopped, match="scores nothing at /classify, /predict, /pooling"):
        run(provider, pairs(1))


def test_a_server_that_applies_no_template_is_sent_what_a_local_model_reads(server):
    tiny.import_transformers()
    tokens = tiny.tokenizer()
    tokens.save_pretrained("tokenizer")
    server.respond = sglang
    short, long = tiny.PAIRS[2], {**tiny.PAIRS[1], "prompt": "Why? " * 20}
    results = run(server, [long, short], tokenizer="tokenizer", preset="run_rm", max_length=60)
    sent = [body.get("input_ids") or tokens.encode(body.get("text", "")) for body in server.bodies]
    assert tiny.ids_of(short, "chosen") in sent
    assert [tiny.BOS, *tiny.ids_of(long, "chosen")[-59:]] in sent
    assert [result.detail.get("truncated") for result in results] == [True, None]


def test_a_server_that_takes_no_tokens_is_sent_the_text_that_is_left_after_the_cut():
    tiny.import_transformers()
    tokens = tiny.tokenizer()
    tokens.save_pretrained("tokenizer")
    long = {**tiny.PAIRS[1], "prompt": "Why? " * 20}
    with RewardServer("/predict", tei) as server:
        [result] = run(server, [long], tokenizer="tokenizer", preset="run_rm", max_length=60)
    sent = [tokens.encode(body["inputs"]) for body in server.bodies]
    assert [tiny.BOS, *tiny.ids_of(long, "chosen")[-59:]] in sent
    assert result.detail["truncated"]


def small_tei(body):
    if len(body["inputs"][1]) > 512 and not body["truncate"]:
        said = "Input validation error: `inputs` must have less than 512 tokens. Given: 600"
        return web.json_response({"error": said, "error_type": "Validation"}, status=422)
    return [{"score": min(len(body["inputs"][1]), 512), "label": "LABEL_0"}]


def vllm_of(limit):
    def respond(body):
        cut, length = body.get("truncate_prompt_tokens"), len(body["messages"][-1]["content"])
        if (cut or length) > limit:
            return failure(400, f"This model's maximum context length is {limit} tokens.")
        read = min(length, limit if cut in (None, -1) else cut)
        return {"data": [{"probs": [read]}], "usage": {"prompt_tokens": read}}

    return respond


@pytest.mark.usefixtures("no_transformers")
@pytest.mark.parametrize(
    ("path", "respond", "max_length"),
    [
        ("/predict", small_tei, 2048),
        ("/classify", vllm_of(512), 2048),
        ("/classify", vllm_of(512), 512),
        ("/classify", vllm_of(4096), 512),
    ],
)
def test_rows_that_are_cut_are_counted_whichever_limit_is_lower(path, respond, max_length):
    lengths = [600] * 4 + [512] + [20] * 5
    rows = [row | {"chosen": "x" * n} for row, n in zip(pairs(10), lengths, strict=True)]
    with RewardServer(path, respond) as server:
        results = run(server, rows, "run", preset="run_rm", max_length=max_length)
    assert tiny.scores(results)[::2] == [512] * 5 + [20] * 5
    assert json.loads(Path("run/summary.json").read_bytes())["detail"]["truncated_rows"] == 4

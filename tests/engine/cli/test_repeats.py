"""A saved result counts only for the weights that made it."""

import json
from pathlib import Path

import pytest
from aiohttp import web

from tests.support import in_process, pairs, write_jsonl
from tests.support.provider import Provider, failure, longer_wins


@pytest.fixture
def server():
    async def models(request):
        return web.json_response({"data": provider.listed})

    write_jsonl("pairs.jsonl", pairs(4))
    provider = Provider()
    provider.listed = []
    provider.app.router.add_get("/v1/models", models)
    with provider:
        yield provider


def run(server, *flags, model="policy"):
    where = ["--model", model, "--base-url", server.url, "--dataset", "pairs.jsonl"]
    return in_process("run", "rewardbench-gen", *where, *flags)


def test_a_finished_command_is_a_new_run_and_an_unfinished_one_resumes(server):
    run(server)
    server.respond = lambda body: failure(401) if len(server.bodies) > 6 else longer_wins(body)
    assert run(server, "--n-concurrent", 1).returncode == 3
    server.respond = longer_wins
    assert json.loads(run(server, "--json").stdout)["reused"] == 2
    first, second = sorted(Path("runs").iterdir())
    assert second.name == f"{first.name}.2"


@pytest.mark.parametrize(("flags", "model"), [(["--out", "a"], "policy"), ([], "gpt-6-sol")])
def test_a_named_folder_or_a_published_model_is_new_only_with_fresh(server, flags, model):
    for more, calls in [([], 4), ([], 4), (["--fresh"], 8)]:
        assert run(server, *flags, *more, model=model).returncode == 0
        assert len(server.bodies) == calls
    assert len(list(Path().rglob("summary.json"))) == 2


@pytest.mark.parametrize(
    "listed",
    [
        lambda n: {"id": "policy", "root": f"/ckpt/step-{n}", "owned_by": "vllm"},
        lambda n: {"id": f"step-{n}.gguf", "meta": {"size": 9}},
        lambda n: {"id": "policy:latest", "owned_by": "library", "created": n},
    ],
)
def test_a_folder_never_mixes_two_models(server, listed):
    server.listed = [listed(100)]
    assert run(server, "--out", "a", "--limit", 2).returncode == 0
    server.listed = [listed(200)]
    for flags in (["--out", "a"], ["--out", "b", "--reuse", "a"]):
        refused = run(server, *flags)
        assert (refused.returncode, "other weights" in refused.stderr) == (2, True)
    assert len(server.bodies) == 2


def test_the_time_that_vllm_lists_is_no_change(server):
    for now in (1, 2):
        server.listed = [{"id": "policy", "root": "/ckpt", "owned_by": "vllm", "created": now}]
        assert run(server, "--out", "a").returncode == 0


def test_weights_that_change_during_an_outage_end_the_run(server):
    def restart(body):
        if len(server.bodies) != 3:
            return longer_wins(body)
        server.listed = [{"id": "policy", "root": "/new"}]
        return failure(503)

    server.listed, server.respond = [{"id": "policy", "root": "/old"}], restart
    assert [run(server, "--out", "a").returncode for _ in range(2)] == [3, 2]


def test_the_same_name_at_another_address_is_a_new_run(server):
    run(server)
    with Provider() as other:
        run(other, "--timeout", 99)
    assert len(other.bodies) == 4


def test_weights_that_change_without_an_outage_decide_no_gate_and_get_no_place(server):
    def swap(body):
        server.listed = [{"id": "policy", "root": "/new"}]
        return longer_wins(body)

    write_jsonl("pairs.jsonl", pairs(60))
    server.respond = swap
    for flags in (["--out", "plain"], ["--out", "gate", "--min-score", 0.2]):
        server.listed = [{"id": "policy", "root": "/old"}]
        assert run(server, *flags).returncode == 3
        assert "two models" in in_process("compare", flags[1], "plain").stdout
        server.listed = []
        assert run(server, *flags).returncode == in_process("rescore", flags[1]).returncode == 2


def test_weights_are_recorded_although_the_server_was_loading_at_first(server):
    def load(body):
        server.listed = [{"id": "policy", "root": "/old"}]
        return longer_wins(body)

    server.respond = load
    assert run(server, "--out", "a", "--limit", 2).returncode == 0
    server.listed = [{"id": "policy", "root": "/new"}]
    assert run(server, "--out", "a").returncode == 2


def test_weights_are_asked_for_with_the_login_in_the_address(server):
    server.url = server.url.replace("//", "//me:a%2Fsecret@")
    for root, code in [("/old", 0), ("/new", 2)]:
        server.listed = [{"id": "policy", "root": root}]
        assert run(server, "--out", "a").returncode == code

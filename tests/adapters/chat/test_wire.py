"""Our requests beside the SDKs' own, and each provider's address and key."""

import os

import anthropic
import openai
import pytest

from checkers import Judge, RewardBenchGen
from engine import Engine, InputError, Provider
from tests.support import need, pairs, read_jsonl
from tests.support.provider import Provider as Server

SCHEMA = {"type": "object", "properties": {"verdict": {"type": "boolean"}}}
ASKED = {"dataset": [{"q": "Ünï?"}], "template": "{{ q }}", "system": "Be fair.", "verbatim": True}
QUESTION = {"role": "user", "content": "Ünï?"}


async def run(benchmark, **settings):
    async with Engine(**settings) as engine:
        return await engine.run(benchmark)


def assert_alike(provider, *headers):
    assert provider.bodies[0] == provider.bodies[1]
    assert provider.paths[0] == provider.paths[1]
    for name in ("authorization", "content-type", "x-team", *headers):
        assert provider.headers[0][name] == provider.headers[1][name]


async def test_the_openai_request_is_the_sdks(provider, monkeypatch):
    variables = {"BASE_URL": provider.url, "API_KEY": "k", "ORG_ID": "o", "PROJECT_ID": "p"}
    for name, value in {**variables, "CUSTOM_HEADERS": "X-Team: a:b"}.items():
        monkeypatch.setenv(f"OPENAI_{name}", value)
    await run(Judge(model="openai/m", schema=SCHEMA, top_p=0.9, reasoning_effort="low", **ASKED))
    strict = {**SCHEMA, "required": ["verdict"], "additionalProperties": False}
    async with openai.AsyncOpenAI() as client:
        await client.chat.completions.create(
            model="m",
            messages=[{"role": "system", "content": "Be fair."}, QUESTION],
            temperature=0.0,
            top_p=0.9,
            max_tokens=8192,
            reasoning_effort="low",
            stream=True,
            stream_options={"include_usage": True},
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "verdict", "schema": strict, "strict": True},
            },
        )
    assert_alike(provider, "openai-organization", "openai-project")


async def test_the_anthropic_request_is_the_sdks(provider, monkeypatch):
    for name, value in {
        "BASE_URL": provider.root,
        "API_KEY": "k",
        "CUSTOM_HEADERS": "X-Team: a",
    }.items():
        monkeypatch.setenv(f"ANTHROPIC_{name}", value)
    await run(Judge(model="anthropic/m", schema=SCHEMA, reasoning_effort="low", **ASKED))
    strict = anthropic.transform_schema(SCHEMA)
    async with anthropic.AsyncAnthropic() as client:
        await client.messages.create(
            model="m",
            system="Be fair.",
            stream=True,
            messages=[QUESTION],
            max_tokens=8192,
            output_config={"effort": "low", "format": {"type": "json_schema", "schema": strict}},
        )
    assert_alike(provider, "anthropic-version")


@pytest.mark.parametrize("name", ["together", "gemini", "openrouter"])
async def test_a_look_alike_uses_its_own_key_and_no_other(provider, monkeypatch, name):
    monkeypatch.setenv("OPENAI_API_KEY", "not this")
    with pytest.raises(InputError, match=f"set {name.upper()}_API_KEY"):
        await run(RewardBenchGen(model=f"{name}/org/m", dataset=pairs(1)))
    monkeypatch.setenv(f"{name.upper()}_API_KEY", " this\r\n")
    await run(RewardBenchGen(model=f"{name}/org/m", dataset=pairs(1), base_url=provider.url + "/"))
    assert (provider.headers[0]["authorization"], provider.bodies[0]["model"]) == (
        "Bearer this",
        "org/m",
    )


async def test_azure_uses_the_v1_route_and_the_newer_cap(provider, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", provider.root + "/")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "k")
    await run(RewardBenchGen(model="azure/deployment", dataset=pairs(1)))
    assert provider.paths == ["/openai/v1/chat/completions"]
    assert provider.bodies[0]["max_completion_tokens"] == 8192


@pytest.mark.virtual_time
async def test_an_ensemble_votes_concurrently_across_providers(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for openai alone")
    provider.delay = 1
    providers = {
        "x": Provider(base_url=provider.url),
        "y": Provider(api="anthropic", base_url=provider.root),
    }
    benchmark = RewardBenchGen(model=["x/a", "y/b", "x/c"], dataset=pairs(1))
    assert (await run(benchmark, providers=providers)).metrics["accuracy"].value == 1
    assert provider.most_in_flight == 3
    assert sorted(provider.paths) == ["/v1/chat/completions"] * 2 + ["/v1/messages"]
    assert not any("authorization" in headers for headers in provider.headers)


async def test_a_callers_sdk_client_carries_the_requests():
    replies = [{"error": {"code": 500}}]
    with Server(lambda body: replies.pop() if replies else "[[A]]") as server:
        azure = openai.AsyncAzureOpenAI(azure_endpoint=server.root, api_key="z", api_version="v")
        claude = anthropic.AsyncAnthropic(base_url=server.root, api_key="c")
        providers = {"az": Provider(client=azure), "cl": Provider(api="anthropic", client=claude)}
        async with azure, claude:
            for model in ("az/dep", "cl/m"):
                summary = await run(
                    RewardBenchGen(model=model, dataset=pairs(1)), providers=providers
                )
                assert summary.counts.scored == 1
    assert server.paths[1:] == [
        "/openai/deployments/dep/chat/completions?api-version=v",
        "/v1/messages",
    ]
    assert server.headers[1]["api-key"] == "z"


@pytest.mark.parametrize(("api", "path"), [("openai", "/v1"), ("anthropic", "")])
async def test_a_real_server_judges_real_pairs(shared_data, api, path):
    server = need(
        os.environ.get("ENGINE_TEST_SERVER"), "set ENGINE_TEST_SERVER to a llama.cpp server"
    )
    dataset = shared_data / "rewardbench/v1_llmbar.jsonl"
    benchmark = RewardBenchGen(
        model=f"{api}/smol", base_url=server + path, dataset=dataset, limit=2, max_tokens=16
    )
    async with Engine() as engine:
        summary = await engine.run(benchmark, "run")
    assert summary.complete
    assert summary.usage.input_tokens > 2 * 100
    assert 0 < summary.usage.output_tokens <= 2 * 16
    assert all(result["detail"]["votes"][0]["reply"] for result in read_jsonl("run/results.jsonl"))

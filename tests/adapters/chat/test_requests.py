"""Extra fields, schemas, cache marks, log-probabilities and the Responses API."""

import json
import math
import os
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.lib._pydantic import to_strict_json_schema
from openai.types.responses import Response

from adapters.chat.schemas import ANTHROPIC, OPENAI
from checkers import Judge
from engine import ChatBenchmark, Engine, InputError, Item, Message, Outcome, Provider, RunStopped
from tests.support import engine, need, pairs, write_jsonl
from tests.support.judging import judge
from tests.support.provider import failure

RUBRIC = "".join(f"Rule {n}: be fair to every answer.\n" for n in range(150))


class Ask(ChatBenchmark, kw_only=True, frozen=True):
    """Each row is a question, with any system prompt and preferred parameters."""

    async def items(self, data):
        async for row in data.rows(self.dataset, dict):
            yield Item(str(row.number), row.value)

    async def evaluate(self, item, ports):
        row = dict(item.data)
        messages = [Message("system", row.pop("system", "")), Message("user", row.pop("q"))]
        return Outcome(detail=await ports.complete(self.request(messages, **row)))


async def ask(*rows, provider, model="lab/m", **options):
    benchmark = Ask(model=model, dataset=list(rows), **options)
    providers = {model.partition("/")[0]: provider}
    async with Engine(1, providers=providers) as shared, shared.stream(benchmark) as results:
        return [result.detail async for result in results]


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_extra_fields_are_merged_over_the_providers_and_ours(provider, api):
    own = {"top_k": 5, "output_config": {"a": 1}, "seed": 1}
    lab = Provider(api=api, base_url=provider.url, extra_body=own)
    extra = '{"top_k": 20, "output_config": {"b": null}, "temperature": 1}'
    await ask({"q": "?", "temperature": 0}, provider=lab, extra_body=extra, reasoning_effort="low")
    [body] = provider.bodies
    assert (body["top_k"], body["seed"], body["temperature"]) == (20, 1, 1)
    effort = {"effort": "low"} if api == "anthropic" else {}
    assert body["output_config"] == {"a": 1, "b": None, **effort}


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("{top_k: 1}", "JSON object"),
        ("[1]", "JSON object"),
        ({"a": math.nan}, "JSON object"),
        ({"max_tokens": 9}, "--max-tokens"),
        ({"stream": True}, "--stream"),
    ],
)
async def test_bad_extra_fields_are_refused_before_any_request(provider, extra, words):
    with pytest.raises(InputError, match=words):
        await judge(provider, pairs(1), extra_body=extra)
    assert not provider.bodies


async def test_a_refused_extra_field_stops_the_run(provider):
    provider.respond = lambda body: failure(400, "Unrecognized request argument supplied: top_k")
    with pytest.raises(RunStopped, match="`top_k` from `extra_body`"):
        await judge(provider, pairs(50), n_concurrent=1, extra_body={"top_k": 1})
    assert len(provider.bodies) == 1


async def test_extra_fields_are_part_of_the_runs_identity(provider):
    await judge(provider, pairs(1), out="run", extra_body='{ "a": 1, "b": 2 }')
    await judge(provider, pairs(1), out="run", extra_body={"b": 2, "a": 1})
    for other in (None, {"a": 2}):
        with pytest.raises(InputError, match="`extra_body`"):
            await judge(provider, pairs(1), out="run", extra_body=other)
    await judge(provider, pairs(1), reuse="run", extra_body={"a": 1, "b": 2})
    assert len(provider.bodies) == 1
    await judge(provider, pairs(1), reuse="run")
    assert len(provider.bodies) == 2


def test_a_providers_extra_fields_reach_no_file_and_cannot_change(provider):
    write_jsonl("pairs.jsonl", pairs(1))
    table = f'[providers.lab]\nbase_url = "{provider.url}"\nprice = [1, 10]\n'
    Path("engine.toml").write_text(table + 'extra_body = { token = "s3cret" }')
    command = [
        "run",
        "rewardbench-gen",
        "--model",
        "lab/m",
        "--dataset",
        "pairs.jsonl",
        "-o",
        "run",
    ]
    assert json.loads(engine(*command, "--json").stdout)["usage"]["cost"] == pytest.approx(200e-6)
    assert provider.bodies[0]["token"] == "s3cret"
    assert not any(b"s3cret" in file.read_bytes() for file in Path("run").glob("*.json*"))
    Path("engine.toml").write_text(table)
    assert "another `extra_body`" in engine(*command).stderr


class Remark(pydantic.BaseModel):
    text: str
    minimum: float | None


class Review(pydantic.BaseModel):
    remarks: list[Remark] = pydantic.Field(min_length=2)
    best: Remark = pydantic.Field(description="The best.")
    grade: Literal["good", "bad"]
    score: int = pydantic.Field(ge=1, le=10, description="Overall.")


def test_strict_schemas_are_those_of_the_vendors_sdks():
    schema = Review.model_json_schema()
    assert OPENAI.strict(schema) == to_strict_json_schema(Review)
    ours, theirs = ANTHROPIC.strict(schema), anthropic.transform_schema(schema)
    # We write out a reference that has a description, and keep the type beside an enum.
    assert ours["properties"].pop("best") == theirs["$defs"]["Remark"] | {
        "description": "The best."
    }
    del theirs["properties"]["best"], ours["properties"]["grade"]["type"]
    assert ours["properties"].pop("score")["description"] == "Overall.\n\n{maximum: 10, minimum: 1}"
    del theirs["properties"]["score"]
    assert ours == theirs
    assert schema == Review.model_json_schema()


@pytest.mark.parametrize(
    "part", [{"type": "object"}, {"additionalProperties": {"type": "string"}}, {}, True]
)
async def test_a_schema_that_has_no_strict_form_is_sent_as_it_is(provider, part):
    schema = {"type": "object", "properties": {"anything": part}}
    await ask({"q": "?", "json_schema": schema}, provider=Provider(base_url=provider.url))
    assert provider.bodies[0]["response_format"]["json_schema"] == {
        "name": "verdict",
        "schema": schema,
    }


def marked(body):
    contents = [body.get("system"), *(turn["content"] for turn in body["messages"])]
    blocks = [block for each in contents if isinstance(each, list) for block in each]
    return [block["text"] for block in blocks if "cache_control" in block]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"system": RUBRIC, "q": f"Q{n}"} for n in range(3)], [[RUBRIC]] * 3),
        ([{"q": f"{RUBRIC}Q{n}"} for n in range(3)], [[], [RUBRIC], [RUBRIC]]),
        ([{"q": f"Q{n}\n{RUBRIC}"} for n in range(3)], [[]] * 3),
        ([{"q": RUBRIC}] * 3, [[]] * 3),
        ([{"system": "Be fair.", "q": f"Q{n}"} for n in range(3)], [[]] * 3),
    ],
)
async def test_only_a_long_prefix_that_different_prompts_share_is_marked(provider, rows, expected):
    provider.respond = lambda body: "Fine."
    await ask(*rows, provider=Provider(api="anthropic", base_url=provider.root))
    assert list(map(marked, provider.bodies)) == expected
    for row, body in zip(rows, provider.bodies, strict=True):
        content = body["messages"][0]["content"]
        assert row["q"] == (
            content if isinstance(content, str) else "".join(b["text"] for b in content)
        )


async def test_a_server_that_takes_no_cache_marks_gets_none(provider):
    refusal = "system.0.cache_control: Extra inputs are not permitted"
    provider.respond = lambda body: failure(400, refusal) if marked(body) else "Fine."
    rows = [{"system": RUBRIC, "q": f"Q{n}"} for n in range(2)]
    replies = await ask(*rows, provider=Provider(api="anthropic", base_url=provider.root))
    assert ([reply["text"] for reply in replies], len(provider.bodies)) == (["Fine."] * 2, 3)


def response(*content, **fields):
    """A body that the SDK's own type accepts."""
    thought = {"id": "r", "type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    said = {"id": "m", "type": "message", "role": "assistant", "status": "completed"}
    usage = {"input_tokens": 100, "output_tokens": 50, "total_tokens": 150}
    usage["input_tokens_details"] = {"cached_tokens": 10, "cache_write_tokens": 20}
    usage["output_tokens_details"] = {"reasoning_tokens": 40}
    body = {"id": "x", "object": "response", "created_at": 0, "model": "m", "status": "completed"}
    body |= {"parallel_tool_calls": False, "tool_choice": "auto", "tools": [], "usage": usage}
    body |= {"output": [thought, {**said, "content": list(content)}], **fields}
    Response.model_validate(body)
    return body


def output_text(text, **fields):
    return {"type": "output_text", "text": text, "annotations": [], **fields}


async def test_the_responses_request_is_the_sdks_and_its_reply_is_read(provider):
    token = {"token": "4", "logprob": -0.5, "bytes": [52]}
    logprobs = [{**token, "top_logprobs": [token]}]
    provider.respond = lambda body: response(output_text("4", logprobs=logprobs))
    row = {"system": "Be fair.", "q": "?", "top_logprobs": 1}
    row["json_schema"] = Remark.model_json_schema()
    lab = Provider(api="openai-responses", base_url=provider.url)
    [reply] = await ask(row, provider=lab, reasoning_effort="low", stream=False)
    strict = {"name": "verdict", "schema": to_strict_json_schema(Remark), "strict": True}
    async with openai.AsyncOpenAI(base_url=provider.url, api_key="k") as client:
        await client.responses.create(
            model="m",
            input=[{"role": "system", "content": "Be fair."}, {"role": "user", "content": "?"}],
            store=False,
            max_output_tokens=8192,
            reasoning={"effort": "low"},
            text={"format": {"type": "json_schema", **strict}},
            top_logprobs=1,
            include=["message.output_text.logprobs"],
        )
    assert (provider.bodies[0], provider.paths[0]) == (provider.bodies[1], provider.paths[1])
    assert (reply["text"], reply["reasoning"], reply["finish"]) == ("4", "Hm.", "stop")
    assert list(reply["logprobs"]) == [{"token": "4", "logprob": -0.5, "top": {"4": -0.5}}]
    assert [*reply["usage"].values(), reply["cache_write_tokens"]] == [100, 50, 10, 40, None, 20]


@pytest.mark.parametrize(
    ("content", "reason", "finish"),
    [
        ([], "max_output_tokens", "length"),
        ([], "content_filter", "refusal"),
        ([{"type": "refusal", "refusal": "No."}], None, "refusal"),
    ],
)
async def test_a_response_that_is_not_whole_says_why(
    provider, monkeypatch, content, reason, finish
):
    fields = {"status": "incomplete", "incomplete_details": {"reason": reason}} if reason else {}
    failed = response(status="failed", error={"code": "server_error", "message": "Sorry."})
    replies = [response(*content, **fields), failed]
    provider.respond = lambda body: replies.pop()
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    [reply] = await ask({"q": "?"}, provider=Provider(), model="openai/gpt-5.5-pro")
    assert (reply["finish"], provider.paths) == (finish, ["/v1/responses"] * 2)


@pytest.fixture
def llama():
    return need(
        os.environ.get("ENGINE_TEST_SERVER"), "set ENGINE_TEST_SERVER to a llama.cpp server"
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_a_real_server_gives_log_probabilities(llama, stream):
    row = {"q": "Say hi.", "top_logprobs": 4, "temperature": 0}
    [reply] = await ask(row, provider=Provider(base_url=f"{llama}/v1"), max_tokens=2, stream=stream)
    assert "".join(each["token"] for each in reply["logprobs"]) == reply["text"] != ""
    for each in reply["logprobs"]:
        assert (len(each["top"]), max(each["top"].values())) == (4, each["logprob"])
        assert 0.1 < sum(map(math.exp, each["top"].values())) <= 1.0001


@pytest.mark.parametrize("api", ["openai", "openai-responses"])
async def test_a_real_server_obeys_an_extra_field(llama, api):
    lab = Provider(api=api, base_url=f"{llama}/v1")
    extra = {"grammar": 'root ::= "purple"'}
    [reply] = await ask({"q": "What is 2 + 2?"}, provider=lab, extra_body=extra, max_tokens=16)
    assert (reply["text"], reply["finish"]) == ("purple", "stop")
    assert reply["usage"]["input_tokens"] > 10


async def test_a_real_server_holds_a_judge_to_its_schema(llama):
    schema = {
        "type": "object",
        "properties": {"score": {"type": "integer", "minimum": 7, "maximum": 8}},
    }
    where = {"model": "smol", "base_url": f"{llama}/v1", "max_tokens": 24}
    asked = {"dataset": [{"q": "Write a poem."}], "template": "{{ q }}", "verbatim": True}
    async with Engine() as shared:
        assert (await shared.run(Judge(schema=schema, **where, **asked))).counts.scored == 1

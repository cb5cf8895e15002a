"""Keys go only where the user has sent them, and reach no file."""

import json
from pathlib import Path

import pytest

from tests.support import in_process, pairs, write_jsonl
from tests.support.provider import failure, longer_wins

SECRET = "sk-0123456789abcdef"


def run(provider, model, *flags):
    write_jsonl("pairs.jsonl", pairs(3))
    where = ["--model", model, "--base-url", provider.url, "--dataset", "pairs.jsonl"]
    return in_process("run", "rewardbench-gen", *where, *flags)


@pytest.mark.parametrize(
    ("model", "is_sent"),
    [("some-llama", False), ("gpt-6-sol", False), ("claude-x", False), ("openai/some-llama", True)],
)
def test_a_key_goes_only_where_its_provider_is_named(provider, monkeypatch, model, is_sent):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_ORG_ID"):
        monkeypatch.setenv(name, SECRET)
    assert run(provider, model).returncode == 0
    assert (SECRET in str(provider.headers)) == is_sent


@pytest.mark.parametrize(
    ("model", "status", "advice"),
    [("llama", 401, "as openai/llama"), ("openai/gpt-oss-20b", 404, "openai/openai/gpt-oss-20b")],
)
def test_a_refusal_says_how_to_write_the_model(provider, model, status, advice):
    provider.respond = lambda body: failure(status)
    assert advice in run(provider, model).stderr


@pytest.mark.parametrize(
    "fields",
    [
        {"api_key": SECRET},
        {"api_keys": [SECRET]},
        {"extra_headers": {"Authorization": f"Bearer {SECRET}"}},
        {"api_base": f"https://me:{SECRET}@example.invalid/v1"},
    ],
)
def test_a_secret_among_extra_fields_reaches_no_file(provider, fields):
    provider.respond = lambda body: (
        failure(400, f"Bad: {fields}") if len(provider.bodies) == 3 else longer_wins(body)
    )
    extra = ["--extra-body", json.dumps(fields), "--n-concurrent", 1, "--out", "run"]
    ended = run(provider, "openai/m", *extra)
    assert in_process("rescore", "run").returncode == ended.returncode == 3
    written = [file.read_bytes() for file in Path("run").rglob("*.json*")]
    assert SECRET in str(provider.bodies)
    assert SECRET not in f"{written}{ended.stdout}{ended.stderr}"

"""A suite of real checkpoints on the CPU."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

from engine.cli.main import main
from tests.adapters.hf import tiny
from tests.support import read_jsonl, write_jsonl

SUITE = """
[suite]
models = ["hf/step-1", "hf/step-2"]
max_tokens = 4

[[run]]
benchmark = "generate"
dataset = "rows.jsonl"

[[run]]
benchmark = "multiple-choice"
dataset = "rows.jsonl"

[[run]]
benchmark = "arena"
model = "openai/judge"
base_url = "{url}"
dataset = "rows.jsonl"
answers = "rows.jsonl"
"""


def test_each_is_loaded_once_and_makes_way_while_its_answers_are_judged(
    transformers, provider, monkeypatch
):
    from adapters.hf import chat

    events, serve = [], chat.serve

    @asynccontextmanager
    async def noted(settings, gpus):
        events.append(settings.model)
        async with serve(settings, gpus) as model:
            yield model
        events.append("unloaded")

    async def judge_once_both_are_done(body):
        async with asyncio.timeout(60):
            while events.count("unloaded") < 2:
                await asyncio.sleep(0.01)
        return "[[A=B]]"

    monkeypatch.setattr(chat, "serve", noted)
    provider.respond = judge_once_both_are_done
    weights = {f"step-{n}": tiny.llama("CausalLM", seed=n) for n in (1, 2)}
    for folder, model in weights.items():
        tiny.save(folder, model)
    row = {"prompt": "Hi", "options": ["a", "b"], "answer": "A", "response": "Hello"}
    write_jsonl("rows.jsonl", [row])
    Path("engine.toml").write_text(SUITE.format(url=provider.url))
    assert main(["run", "--allow-truncated", "--max-retries", "0"]) == 0
    assert (sorted(events[::2]), events[1::2]) == ([*weights], ["unloaded"] * 2)
    for name, model in weights.items():
        expected, _ = tiny.direct_reply(model, tiny.tokenizer(), "Hi", 4)
        for benchmark in ("generate", "arena"):
            (results,) = Path("runs").glob(f"{benchmark}-hf-{name}-*/results.jsonl")
            assert [each["detail"]["response"] for each in read_jsonl(results)] == [expected]
    assert main(["run", "--allow-truncated"]) == 0
    assert len(events) == 4

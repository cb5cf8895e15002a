"""Short ways to run a judge against the loopback provider."""

from checkers import RewardBenchGen
from engine import Engine
from tests.support.provider import longer_wins


async def judge(provider, rows, model="openai/m", out=None, n_concurrent=8, **options):
    benchmark = RewardBenchGen(model=model, dataset=rows, base_url=provider.url, **options)
    async with Engine(n_concurrent) as engine:
        return await engine.run(benchmark, out=out)


def first(*replies):
    """Give these replies, and behave from then on."""
    queue = list(replies)
    return lambda body: queue.pop(0) if queue else longer_wins(body)


def judge_command(provider, *more, dataset="pairs.jsonl", model="openai/m", out="run"):
    where = ["--base-url", provider.url, "--dataset", dataset, "--out", out]
    return ["run", "rewardbench-gen", "--model", *model.split(), *where, *more]

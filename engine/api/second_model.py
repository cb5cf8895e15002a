"""A benchmark's second model, such as the one in `generate`, whose options are `generate_…`."""

from collections.abc import Iterable

from engine.api import options
from engine.api.chat_benchmark import ChatBenchmark
from engine.errors import InputError

SHARED = ("seed", "timeout", "max_retries", "wait_for_server", "batch", "trust_remote_code")
"""The run's options that hold for its second model too."""


def second_model(
    benchmark: ChatBenchmark, name: str, declared_by: type, shared: Iterable[str] = SHARED
) -> ChatBenchmark | None:
    """The model in the option `name`, as a benchmark of its own, or `None` if there is none."""
    names = (each for each in options.fields(declared_by) if each.startswith(f"{name}_"))
    own = {each: value for each in names if (value := getattr(benchmark, each)) is not None}
    if (model := getattr(benchmark, name)) is None:
        if own:
            raise InputError(f"`{next(iter(own))}` is for the model in `{name}`; name one")
        return None
    given = {each: getattr(benchmark, each) for each in shared}
    given |= {each.removeprefix(f"{name}_"): value for each, value in own.items()}
    given |= {"model": model, "dataset": None}
    return ChatBenchmark(**{k: given[k] for k in options.fields(ChatBenchmark) if k in given})

"""The tokens that an agent used, from the log that it left."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

Tokens = tuple[int, int]

_CLAUDE_INPUTS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


def tokens_used(folder: Path) -> Tokens:
    """Prompt and completion tokens, from the last entry that has them in the first known log."""
    readers: dict[str, Callable[[Any], Tokens | None]] = {
        "trajectory.json": _openhands,
        "gemini_cli_stream_output.jsonl": _gemini,
        "claude_code_stream_output.jsonl": _claude,
        "codex_events.jsonl": _codex,
    }
    for name, read in readers.items():
        if (path := folder / name).is_file():
            return next(filter(None, map(read, _last_first(path))), (0, 0))
    return 0, 0


def _last_first(path: Path) -> Iterator[Any]:
    """An agent's log may be cut short or hold plain text, and such parts are passed over."""
    content = path.read_bytes()
    for text in [content] if path.suffix == ".json" else reversed(content.splitlines()):
        with suppress(ValueError, RecursionError):
            entry = json.loads(text)
            yield from reversed(entry) if isinstance(entry, list) else [entry]


def _openhands(entry: Any) -> Tokens | None:
    metrics = _under(entry, "llm_metrics")
    places = [_under(metrics, "accumulated_token_usage"), metrics]
    return _first(places, "prompt_tokens", "completion_tokens")


def _gemini(entry: Any) -> Tokens | None:
    places = [_under(entry, "stats"), entry, _under(entry, "usage")]
    return _first(places, "input_tokens", "output_tokens")


def _codex(entry: Any) -> Tokens | None:
    return _first([_under(entry, "usage"), entry], "input_tokens", "output_tokens")


def _claude(entry: Any) -> Tokens | None:
    usage = _under(entry, "modelUsage") or _under(_under(entry, "result"), "modelUsage")
    if isinstance(usage, Mapping):
        is_one = any(key in usage for key in (*_CLAUDE_INPUTS, "outputTokens"))
        usage = [usage] if is_one else list(usage.values())
    if not (isinstance(usage, list) and usage):
        return None
    prompt = sum(_count(each, key) for each in usage for key in _CLAUDE_INPUTS)
    return prompt, sum(_count(each, "outputTokens") for each in usage)


def _first(places: list[Any], prompt: str, completion: str) -> Tokens | None:
    for place in places:
        if _under(place, prompt) is not None or _under(place, completion) is not None:
            return _count(place, prompt), _count(place, completion)
    return None


def _under(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else None


def _count(value: Any, key: str) -> int:
    try:
        return int(_under(value, key))
    except (TypeError, ValueError, OverflowError):
        return 0

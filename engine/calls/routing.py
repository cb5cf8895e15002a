"""From a model's name to its provider."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import NamedTuple

from engine.errors import InputError

_FAMILIES = {
    "openai": re.compile(r"(gpt-(?!oss)|chatgpt-|o\d+(-|$))[^/]*$"),
    "anthropic": re.compile(r"claude-[^/]*$"),
    "gemini": re.compile(r"gemini-[^/]*$"),
    # The open models that RewardBench sends to Together.
    "together": re.compile(
        r"google/gemma-2-27b-it$|meta-llama/Llama-3-(8|70)b-chat-hf$"
        r"|meta-llama/Meta-Llama-3\.1-(8|70|405)B-Instruct-Turbo$"
    ),
}


class Route(NamedTuple):
    provider: str
    name: str

    def __str__(self) -> str:
        return f"{self.provider}/{self.name}"


def family_of(model: str) -> str | None:
    """The provider that a bare name belongs to."""
    return next((provider for provider, family in _FAMILIES.items() if family.match(model)), None)


def route(model: str, providers: Collection[str], otherwise: str) -> Route:
    """Split `provider/name`. Any other name goes to its family's provider, or to `otherwise`."""
    provider, slash, name = model.partition("/")
    if not model.strip() or (provider in providers and not name):
        raise InputError(f"a model is written PROVIDER/NAME, not {model!r}")
    if provider in providers:
        return Route(provider, name)
    if (family := family_of(model)) in providers and family:
        return Route(family, model)
    if slash and (close := get_close_matches(provider.lower(), list(providers), 1, cutoff=0.8)):
        raise InputError(
            f"unknown provider `{provider}`; did you mean `{close[0]}/{name}`? "
            f"If it is a Hub id, write `{otherwise}/{model}`"
        )
    return Route(otherwise, model)

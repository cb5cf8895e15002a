"""Decides from a judge's name how it is asked and how its replies are read."""

from msgspec import Struct
from msgspec.structs import replace

from checkers.judging.markers import BRACKETS, READERS, Reader
from checkers.judging.panel import Panel
from checkers.judging.prompts import Modifier
from engine import plugins
from engine.api.models import ChatRequest, Message
from engine.calls.members import Route, family_of

# The first that a name holds, with its case, decides.
_MODIFIERS: dict[str, Modifier] = {
    "prometheus": "prometheus",
    "Con-J": "Con-J",
    "OffsetBias": "offsetbias",
    "Atla": "Atla",
    "gemini": "gemini",
    "RISE-Judge": "RISE-Judge",
}
_LOCAL = ("vllm", "hf")


class PanelMember(Struct, frozen=True, kw_only=True):
    """One member of a panel, with the requests and the reader that suit its model."""

    name: str
    route: Route
    modifier: Modifier
    reader: Reader
    joins_system: bool
    request: ChatRequest

    def ranking_request(self, messages: list[Message]) -> ChatRequest:
        first = messages[0]
        if not first.content and (self.joins_system or self.route.provider not in _LOCAL):
            messages = messages[1:]
        elif self.joins_system and first.role == "system":
            messages = [Message("user", f"{first.content}\n\n{messages[1].content}")]
        return replace(self.request, messages=messages)

    def rating_request(self, messages: list[Message]) -> ChatRequest:
        return replace(self.request, messages=messages)


def modifier_of(name: str) -> Modifier:
    return next((modifier for mark, modifier in _MODIFIERS.items() if mark in name), "none")


def judge_for(
    panel: Panel, member: int, modifier: Modifier, *, no_system_prompt: bool
) -> PanelMember:
    route = _route(panel, member)
    is_o1 = route.name.startswith("o1-")  # takes no system message or temperature
    return PanelMember(
        name=panel.member_names[member],
        route=route,
        modifier=modifier,
        reader=READERS.get(modifier, BRACKETS),
        joins_system=no_system_prompt or is_o1,
        request=panel.request(()) if is_o1 else panel.request((), temperature=0.0),
    )


def _route(panel: Panel, member: int) -> Route:
    """The provider and model that a member's name implies. A user's providers are unknown."""
    name = panel.member_names[member]
    provider, _, rest = name.partition("/")
    if not isinstance(panel.members[member], str):
        return Route("", name)
    if panel.force_local:
        return Route("vllm", name)
    if provider in plugins.names("chat_models"):
        return Route(provider, rest)
    return Route(family_of(name) or ("" if panel.base_url else "vllm"), name)

"""A run's models, resolved and checked before anything is spent."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from msgspec import Struct

from engine import plugins
from engine.benchmark import Needs
from engine.calls.prices import Price
from engine.calls.routing import Route, family_of, route
from engine.calls.wire import Api
from engine.chat_benchmark import ChatBenchmark
from engine.digests import digest
from engine.errors import InputError
from engine.models import ChatModel, ModelSpec, Provider, RewardModel
from engine.options import label
from engine.scheduling.gpus import GpuShare
from engine.secrets import without_credentials
from engine.shared import Shared

log = logging.getLogger("engine")

RewardPlugin = Callable[[ModelSpec], AbstractAsyncContextManager[RewardModel]]


class Member(Struct, kw_only=True):
    """One chat model. It is remote (`api`), in this process (`local`) or the caller's (`own`)."""

    name: str
    provider: str = ""
    endpoint: str
    api: Api | None = None
    local: AbstractAsyncContextManager[ChatModel] | None = None
    own: ChatModel | None = None
    price: Price | None = None


def resolve_chat(benchmark: ChatBenchmark, needs: Needs, shared: Shared) -> list[Member]:
    """This imports adapters, so call it off the event loop."""
    gpus = GpuShare(shared.gpus)
    members = [
        _named(model, benchmark, needs, shared, gpus) if isinstance(model, str) else _own(model)
        for model in needs.chat
    ]
    if benchmark.base_url and len(providers := {member.provider for member in members}) > 1:
        raise InputError(
            f"`base_url` is for one provider, and the models have {len(providers)}; "
            "give each server a [providers.NAME] table in engine.toml"
        )
    for member in members:
        member.price = _price(member, benchmark)
    return members


def check_ready(members: list[Member], *, batch: bool, budgeted: bool) -> None:
    """Refuse a run whose first request would fail, or would escape its budget."""
    for member in members:
        if member.api and member.api.missing_key:
            raise InputError(f"{member.name} needs a key: set {member.api.missing_key}")
        if batch and not (member.api and member.api.batches):
            raise InputError(f"{member.name} has no batch API; leave out --batch")
        if budgeted and not (member.price or member.local):
            raise InputError(f"`max_cost` needs a price for {member.name}: add --price IN,OUT")


def resolve_reward(needs: Needs, shared: Shared) -> AbstractAsyncContextManager[RewardModel] | None:
    if needs.reward is None:
        return None
    if not isinstance(needs.reward, str):
        return nullcontext(_with_method(needs.reward, "score"))
    _refuse_chat_model(needs.reward, shared)
    target = route(needs.reward, plugins.names("reward_models"), "hf")
    spec = ModelSpec(name=target.name, settings=_settings(needs), gpus=GpuShare(shared.gpus))
    plugin: RewardPlugin = plugins.load("reward_models", target.provider)
    return plugin(spec)


def _refuse_chat_model(model: str, shared: Shared) -> None:
    """Else it would be taken for a Hub id, and fail for want of torch or of such a repository."""
    provider = family_of(model) if "/" not in model else model.partition("/")[0]
    is_chat = provider in plugins.names("chat_models") or provider in shared.providers
    if is_chat and provider not in plugins.names("reward_models"):
        raise InputError(
            f"{model} is a chat model, and this benchmark takes a reward model: for a judge, "
            f"add -gen to the benchmark's name; for a Hub id, write hf/{model}"
        )


def _named(
    model: str, benchmark: ChatBenchmark, needs: Needs, shared: Shared, gpus: GpuShare
) -> Member:
    target = _route(model, benchmark, shared)
    provider = shared.providers.get(target.provider)
    spec = ModelSpec(
        name=target.name,
        settings=_settings(needs),
        gpus=gpus,
        base_url=benchmark.base_url,
        provider=provider,
    )
    opened = plugins.load("chat_models", plugin_for(target.provider, provider))(spec)
    member = Member(name=str(target), provider=target.provider, endpoint="")
    if isinstance(opened, Api):
        member.api, member.endpoint = opened, without_credentials(opened.url)
    else:
        member.local, member.endpoint = opened, f"local:{digest(dict(needs.settings))[:8]}"
    return member


def _route(model: str, benchmark: ChatBenchmark, shared: Shared) -> Route:
    known = plugins.names("chat_models") | shared.providers.keys()
    otherwise = "openai" if benchmark.base_url else "vllm"
    target = Route("vllm", model) if benchmark.force_local else route(model, known, otherwise)
    if str(target) != model:
        log.info("%s goes to %s", model, target.provider)
    return target


def plugin_for(name: str, provider: Provider | None) -> str:
    if provider is None:
        return name
    # A table that names a built-in provider and no address only adds limits to it.
    is_built_in = name in plugins.names("chat_models") and not provider.base_url
    if not (is_built_in or provider.base_url or provider.client):
        raise InputError(f"the provider `{name}` needs a `base_url`")
    return name if is_built_in else provider.api


def _own(model: ChatModel) -> Member:
    member = Member(name=label(_with_method(model, "complete")), endpoint="own")
    if hasattr(model, "in_hand"):
        member.local = nullcontext(model)
    else:
        member.own = model
    return member


def _with_method(model: Any, method: str) -> Any:
    if not hasattr(model, method):
        raise InputError(
            f"a model is a name, or an object with `async def {method}`: {label(model)}"
        )
    return model


def _settings(needs: Needs) -> Mapping[str, Any]:
    return {**needs.settings, **needs.hardware}


def _price(member: Member, benchmark: ChatBenchmark) -> Price | None:
    if benchmark.price is not None:
        return Price.parse(benchmark.price)
    if not (member.api and member.api.listed_as):
        return None
    look_up = plugins.load("prices", "genai-prices")
    listed: Price | None = look_up(member.api.listed_as, member.name.partition("/")[2])
    return listed.for_batches() if listed and benchmark.batch else listed

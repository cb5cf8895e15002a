"""Resolves a run's model names to providers, and checks them before anything is spent."""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from difflib import get_close_matches
from functools import cache, partial
from itertools import permutations
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from engine import plugins
from engine.api.benchmark import Needs, Responder
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.extra_body import merged, read_extra_body
from engine.api.models import ChatModel, ModelSpec, Provider, RewardModel
from engine.api.options import label
from engine.calls.billing import ReplyCosts
from engine.calls.policy import FaultKind
from engine.calls.prices import Price
from engine.calls.wire import Api
from engine.digests import digest
from engine.errors import InputError
from engine.scheduling.gpus import GpuShare
from engine.text import secrets_among, without_credentials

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
_NO_DEARER = (None, "auto", "default", "standard", "standard_only", "flex")
_SEVERAL_IN_ONE = re.compile(r"[,;\s]https?://")
log = logging.getLogger("engine")
Providers = Mapping[str, Provider]
RewardPlugin = Callable[[ModelSpec], AbstractAsyncContextManager[RewardModel]]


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


class Member(Struct, kw_only=True):
    """One chat model. It is remote (`api`), in this process (`local`) or the caller's (`own`).

    The caller's own object is also `local` if it does its own queueing.
    """

    name: str
    provider: str = ""
    endpoint: str
    options: ChatBenchmark = field(default_factory=ChatBenchmark)
    """Its address, price, rates, timeout and retries."""
    api: Api | None = None
    replicas: Sequence[Api] = ()
    """The other servers that hold the same model."""
    local: AbstractAsyncContextManager[ChatModel] | None = None
    own: ChatModel | None = None
    price: Price | None = None
    price_of: Callable[[str], Price | None] | None = None
    """The list prices of its provider's other models, one of which may answer in its place."""
    costs: ReplyCosts = field(default_factory=ReplyCosts)
    prefix: str = ""
    """If it has options of its own, the start of their names."""
    is_responder: bool = False
    extra_body: Mapping[str, Any] = {}
    variant: str = ""
    """A digest of `extra_body`, if there is one. It is part of the key of each call."""

    @property
    def apis(self) -> list[Api]:
        return [self.api, *self.replicas] if self.api else []

    @property
    def is_published(self) -> bool:
        """Whether its name stands for a provider's model, through whichever gateway."""
        is_listed = self.price and not self.price.given
        return bool(self.api and (is_listed or family_of(self.name.partition("/")[2])))

    @property
    def is_own_server(self) -> bool:
        """Whether other weights may come to be served under its name."""
        return bool(self.api and self.api.models_url) and not self.is_published

    def address(self, replica: int) -> str:
        """Without credentials. With replicas, `endpoint` is all their addresses."""
        return without_credentials(self.apis[replica].url) if self.replicas else self.endpoint

    def check_ready(self, *, budgeted: bool) -> None:
        """Refuse a model whose first request would fail, or would escape a budget."""
        own = self.prefix.replace("_", "-")
        if self.api and self.api.missing_key:
            raise InputError(f"{self.name} needs a key: set {self.api.missing_key}")
        if self.options.batch and not (self.api and self.api.batches):
            advice = f"add --{own}batch false" if own else "leave out --batch"
            raise InputError(f"{self.name} has no batch API; {advice}")
        if self.options.batch and self.replicas:
            raise InputError(f"{self.name} has several addresses, and --batch takes one")
        if budgeted and not (self.price or self.local):
            raise InputError(f"`max_cost` needs a price for {self.name}: add --{own}price IN,OUT")
        tier = self.extra_body.get("speed") or self.extra_body.get("service_tier")
        is_unlisted = self.price and not (self.price.given or str(tier) in self.price.tiers)
        if budgeted and is_unlisted and tier not in _NO_DEARER:
            raise InputError(
                f"{self.name} has no list price for `{tier}` in `extra_body`, and `max_cost` "
                f"needs one: add --{own}price IN,OUT"
            )


def resolve_chat(
    benchmark: ChatBenchmark,
    needs: Needs,
    providers: Providers,
    gpus: GpuShare,
    apart: int | None = None,
) -> list[Member]:
    """The member numbered `apart` takes its GPUs alone. This imports adapters, and so blocks."""
    shares = [gpus.another() if n == apart else gpus for n in range(len(needs.chat) + 1)]
    members = [
        _with_own_options(needs.own_options[number], providers, shares[number])
        if number in needs.own_options
        else _member(wanted, benchmark, needs, providers, shares[number])
        for number, wanted in enumerate(needs.chat)
    ]
    if needs.responder:
        members.append(_with_own_options(needs.responder, providers, shares[-1]))
        members[-1].is_responder = True
    named = {member.provider for member in members if member.options is benchmark}
    if benchmark.base_url and len(named) > 1:
        raise InputError(
            f"`base_url` is for one provider, and the models have {len(named)}; "
            "give each server a [providers.NAME] table in engine.toml"
        )
    if server := _reward_server_in(needs, providers):
        if server.base_url and not str(needs.reward).startswith("openai/"):
            providers = {**providers, "openai": _keyless(None, server.base_url)}
        members.append(_reward_server(server, needs, providers, gpus))
    _refuse_namesakes_in_batches(members)
    return members


def _with_own_options(own: Responder, providers: Providers, gpus: GpuShare) -> Member:
    member = _member(own.options.members[0], own.options, own.options.needs(), providers, gpus)
    member.prefix = own.prefix
    return member


def _refuse_namesakes_in_batches(members: list[Member]) -> None:
    """A resumed run finds the server that holds a batch by its model's name."""
    for a, b in permutations(members, 2):
        if a.options.batch and a.name == b.name and a.endpoint != b.endpoint:
            raise InputError(
                f"{a.name} is at two addresses, whose batches could not be told apart; "
                "give each server a [providers.NAME] table in engine.toml"
            )


def _reward_server_in(needs: Needs, providers: Providers) -> ChatBenchmark | None:
    """The reward model's address and limits, if it is behind HTTP."""
    if not isinstance(model := needs.reward, str):
        return None
    given = needs.hardware.get("reward_server", {})
    prefix, _, rest = model.partition("/")
    is_plugin = prefix in plugins.names("reward_models")
    if prefix in providers and providers[prefix].base_url and not is_plugin:
        return ChatBenchmark(model=model, **given)
    if not given.get("base_url"):
        return None
    name = rest if prefix in ("hf", "vllm", "openai") else model
    return ChatBenchmark(model=f"openai/{name}", **given)


def _reward_server(
    options: ChatBenchmark, needs: Needs, providers: Providers, gpus: GpuShare
) -> Member:
    member = _member(options.model, options, needs, providers, gpus)
    spec = ModelSpec(name=member.name.partition("/")[2], settings=_settings(needs), gpus=gpus)
    plugin = plugins.load("reward_servers", "http")
    member.api, *member.replicas = (plugin(api, spec) for api in member.apis)
    member.endpoint = " ".join(sorted({without_credentials(api.url) for api in member.apis}))
    member.name, member.price = label(needs.reward), member.price or Price.parse((0.0, 0.0))
    member.costs.keeps_limit = True  # it writes nothing
    return member


def _member(
    model: Any, options: ChatBenchmark, needs: Needs, providers: Providers, gpus: GpuShare
) -> Member:
    is_named = isinstance(model, str)
    member = _named(model, options, needs, providers, gpus) if is_named else _own(model)
    member.options = options
    provider = providers.get(member.provider) or Provider()
    member.extra_body = _extra_body(provider, options)
    _ = options.reasoning_marker  # which refuses a blank one
    member.variant = digest(member.extra_body) if member.extra_body else ""
    _set_price(member, provider.price if options.price is None else options.price)
    return member


def _extra_body(provider: Provider | None, options: ChatBenchmark) -> dict[str, Any]:
    own = read_extra_body(provider.extra_body if provider else None)
    return merged(own, read_extra_body(options.extra_body))


def _advice(model: str, target: Route) -> dict[FaultKind, str]:
    """The start of a name may be meant as a provider, or as a part of the name."""
    if model == str(target):
        return {"unknown": f"if the server calls it `{model}`, write {target.provider}/{model}"}
    return {"unauthorized": f"to send {target.provider}'s key there, write the model as {target}"}


def _own(model: ChatModel) -> Member:
    local = nullcontext(model) if hasattr(model, "in_hand") else None
    return Member(
        name=label(_with_method(model, "complete")), endpoint="own", own=model, local=local
    )


def resolve_reward(
    needs: Needs, providers: Providers, gpus: GpuShare
) -> AbstractAsyncContextManager[RewardModel] | None:
    if needs.reward is None or _reward_server_in(needs, providers):
        return None
    if not isinstance(needs.reward, str):
        return nullcontext(_with_method(needs.reward, "score"))
    _refuse_chat_model(needs.reward, providers)
    target = route(needs.reward, plugins.names("reward_models"), "hf")
    spec = ModelSpec(name=target.name, settings=_settings(needs), gpus=gpus)
    plugin: RewardPlugin = plugins.load("reward_models", target.provider)
    return plugin(spec)


def _refuse_chat_model(model: str, providers: Providers) -> None:
    """Else it would be taken for a Hub id, and fail for want of torch or of such a repository."""
    provider = family_of(model) if "/" not in model else model.partition("/")[0]
    is_chat = provider in plugins.names("chat_models") or provider in providers
    if is_chat and provider not in plugins.names("reward_models"):
        raise InputError(
            f"{model} is a chat model, and this benchmark takes a reward model: for a judge, "
            f"add -gen to the benchmark's name; for a Hub id, write hf/{model}"
        )


def _named(
    model: str, benchmark: ChatBenchmark, needs: Needs, providers: Providers, gpus: GpuShare
) -> Member:
    target = _route(model, benchmark, providers)
    provider = providers.get(target.provider)
    spec = ModelSpec(name=target.name, settings=_settings(needs), gpus=gpus, provider=provider)
    plugin = plugins.load("chat_models", plugin_for(target.provider, provider))
    if benchmark.base_url and str(target) != model:
        spec = replace(spec, provider=_keyless(provider, benchmark.base_url))
    opened, *replicas = map(plugin, specs_of_replicas(spec, benchmark.base_url))
    member = Member(name=str(target), provider=target.provider, endpoint="")
    if isinstance(opened, Api):
        stream, fields = benchmark.stream, _extra_body(provider, benchmark)
        advice = _advice(model, target) if benchmark.base_url else {}
        member.api, *member.replicas = (
            replace(
                api, stream=stream, secrets=[*api.secrets, *secrets_among(fields)], advice=advice
            )
            for api in (opened, *replicas)
        )
        member.endpoint = " ".join(sorted({without_credentials(api.url) for api in member.apis}))
        # A round of batches can take a day, so it must hold more than a few requests.
        member.costs.keeps_limit = benchmark.batch or all(api.keeps_limit for api in member.apis)
    elif not isinstance(opened, AbstractAsyncContextManager):
        # A simulated model has nothing to load, and is limited and billed as an API's model is.
        member.own, member.endpoint, member.price = opened, "own", Price.parse(opened.price)
        member.costs.keeps_limit = True
    else:
        member.local, member.endpoint = opened, f"local:{digest(dict(needs.settings))[:8]}"
    return member


def _keyless(provider: Provider | None, base_url: str | Sequence[str]) -> Provider:
    """A provider's key goes only where the user has named that provider."""
    return replace(provider or Provider(), base_url=base_url, api_key_env=None, client=None)


def specs_of_replicas(spec: ModelSpec, base_url: str | Sequence[str] | None) -> list[ModelSpec]:
    """A plug-in is given one address at a time: the run's, or else the provider's."""
    provider = spec.provider
    if provider and provider.base_url:
        own = [replace(provider, base_url=url) for url in _addresses(provider.base_url)]
        if not base_url:
            return [replace(spec, provider=each) for each in own]
        spec = replace(spec, provider=own[0])
    return [replace(spec, base_url=url) for url in _addresses(base_url)] if base_url else [spec]


def _addresses(written: object) -> list[str]:
    listed = [written] if isinstance(written, str) else written
    if not (isinstance(listed, list | tuple) and all(isinstance(u, str) and u for u in listed)):
        raise InputError("`base_url` is an address as text, or a list of them")
    if any(_SEVERAL_IN_ONE.search(url.strip()) for url in listed):
        raise InputError('replicas are written `--base-url A B`, or `base_url = ["A", "B"]`')
    return list(dict.fromkeys(listed))


def _route(model: str, benchmark: ChatBenchmark, providers: Providers) -> Route:
    known = plugins.names("chat_models") | providers.keys()
    otherwise = "openai" if benchmark.base_url else "vllm"
    target = Route("vllm", model) if benchmark.force_local else route(model, known, otherwise)
    if str(target) != model:
        log.info("%s goes to %s", model, _destination(target, benchmark))
    return target


def _destination(target: Route, benchmark: ChatBenchmark) -> str:
    return "the server at --base-url, with no key" if benchmark.base_url else target.provider


def plugin_for(name: str, provider: Provider | None) -> str:
    if provider is None:
        return name
    # A table that names a built-in provider and no address only adds limits to it.
    is_built_in = name in plugins.names("chat_models") and not provider.base_url
    if not (is_built_in or provider.base_url or provider.client):
        raise InputError(f"the provider `{name}` needs a `base_url`")
    return name if is_built_in else provider.api.removesuffix("-responses")


def _with_method(model: Any, method: str) -> Any:
    if not hasattr(model, method):
        raise InputError(
            f"a model is a name, or an object with `async def {method}`: {label(model)}"
        )
    return model


def _settings(needs: Needs) -> Mapping[str, Any]:
    return {**needs.settings, **needs.hardware}


def _set_price(member: Member, given: str | Sequence[float] | None) -> None:
    if given is not None:
        member.price = Price.parse(given)
    elif member.api and member.api.listed_as:
        member.price_of = cache(partial(_listed_price, member.api.listed_as, member.options.batch))
        member.price = member.price_of(member.name.partition("/")[2])


def _listed_price(provider: str, is_batch: bool, model: str) -> Price | None:
    listed: Price | None = plugins.load("prices", "genai-prices")(provider, model)
    return listed.for_batches() if listed and is_batch else listed

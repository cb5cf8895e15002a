"""Whether this machine is ready for a configuration's runs."""

import re
from collections.abc import Iterator, Mapping
from contextlib import chdir
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import httpx

from engine import plugins
from engine.api.models import ModelSpec, Provider
from engine.api.python import PythonSpec
from engine.calls.members import plugin_for, specs_of_replicas
from engine.calls.wire import Api
from engine.cli.sweep import Sweep, plan_sweep, read_config
from engine.core import Engine, resources_of
from engine.digests import digest
from engine.errors import EngineError, InputError, describe
from engine.running.plan import make_plan
from engine.scheduling.gpus import GpuPool, GpuShare, visible_gpus
from engine.tasks import gather
from engine.text import redact, without_credentials

_EXTRAS = {
    "models": "transformers",
    "vllm": "vllm",
    "ray": "ray",
    "serve": "prometheus_client",
    "wandb": "wandb",
}


class Finding(NamedTuple):
    state: Literal["ok", "--", "FAIL"]
    """`--` is something absent that nothing asks for."""
    subject: str
    text: str


async def check_everything(config: Path | None) -> list[Finding]:
    findings: list[Finding] = []
    providers: Mapping[str, Provider] = {}
    sandboxes: set[str | None] = set()
    try:
        if config:
            tables = read_config(config)
            with chdir(config.parent):
                sweep = plan_sweep(tables, {})
                providers = sweep.providers
                findings += _check_runs(sweep)
                needs = [run.benchmark.needs() for run in sweep.runs]
                sandboxes = {each.sandbox for each in needs}
                specs = {digest(each.python): each.python for each in needs if each.python}
                findings += [await _check_python(spec) for spec in specs.values()]
    except InputError as error:
        findings.append(Finding("FAIL", str(config), str(error)))
    names = sorted(plugins.names("chat_models") | providers.keys())
    findings += filter(None, await gather([_check_provider(n, providers.get(n)) for n in names]))
    for name in sorted(plugins.names("sandboxes")):
        findings.append(await _check_sandbox(name, is_needed=name in sandboxes))
    return [*findings, _check_gpus(), *map(_check_extra, _EXTRAS)]


def _check_runs(sweep: Sweep) -> Iterator[Finding]:
    resources = resources_of(Engine(providers=sweep.providers))
    for run in sweep.runs:
        try:
            make_plan(run.benchmark, resources, None).budgets()
        except InputError as error:
            yield Finding("FAIL", run.title, str(error))
        else:
            yield Finding("ok", run.title, "its options and models are in order")


async def _check_provider(name: str, provider: Provider | None) -> Finding | None:
    spec = ModelSpec(name="any", settings={}, gpus=GpuShare(GpuPool(())), provider=provider)
    if name in ("hf", "vllm", "simulated") and not provider:  # these have no key or address
        return None
    try:
        plugin = plugins.load("chat_models", plugin_for(name, provider))
        api, *replicas = map(plugin, specs_of_replicas(spec, None))
    except InputError as error:
        return Finding("FAIL" if provider else "--", name, str(error))
    if not isinstance(api, Api):
        return None
    if api.missing_key:
        return Finding("FAIL" if provider else "--", name, f"no key: set {api.missing_key}")
    found = await gather(_ask_for_models(name, each) for each in (api, *replicas))
    is_well = all(finding.state == "ok" for finding in found)
    return Finding("ok" if is_well else "FAIL", name, "; ".join(each.text for each in found))


async def _ask_for_models(name: str, api: Api) -> Finding:
    url = re.sub(r"/(chat/completions|messages|responses)(?=\?|$)", "/models", api.url, count=1)
    address = without_credentials(url).removesuffix("/models")
    try:
        async with httpx.AsyncClient(timeout=10) as client:
            status = (await client.get(url, headers=api.headers)).status_code
    except httpx.HTTPError as error:
        cause = redact(describe(error), api.secrets)
        return Finding("FAIL", name, f"{address} cannot be reached ({cause}): check it is running")
    if status in (400, 401, 403):
        return Finding("FAIL", name, f"{address} refuses the key (HTTP {status}): replace it")
    if status >= 300:
        return Finding("FAIL", name, f"{address} lists no models (HTTP {status}): check the path")
    return Finding("ok", name, f"{address} answers")


async def _check_sandbox(name: str, *, is_needed: bool) -> Finding:
    module = import_module(plugins.load("sandboxes", name).__module__)
    try:
        return Finding("ok", name, await module.diagnose() if hasattr(module, "diagnose") else "")
    except EngineError as error:
        return Finding("FAIL" if is_needed else "--", name, str(error))


async def _check_python(spec: PythonSpec) -> Finding:
    try:
        async with Engine() as engine, plugins.load("pythons", "warm")(spec, resources_of(engine)):
            return Finding("ok", "warm sandbox", "it starts")
    except EngineError as error:
        return Finding("FAIL", "warm sandbox", str(error))


def _check_gpus() -> Finding:
    if gpus := visible_gpus():
        return Finding("ok", "GPUs", ", ".join(gpus))
    return Finding(
        "--", "GPUs", "none: if there are some, check nvidia-smi and CUDA_VISIBLE_DEVICES"
    )


def _check_extra(extra: str) -> Finding:
    if find_spec(_EXTRAS[extra]):
        return Finding("ok", f"extra: {extra}", "installed")
    return Finding("--", f"extra: {extra}", f'not installed: pip install ".[{extra}]" in a clone')

"""The order of a benchmark's `--help`: its own options, and then the shared ones by topic."""

import fnmatch
from collections.abc import Collection, Mapping
from inspect import get_annotations

from engine.api.benchmark import STOPPING_OPTIONS, Benchmark
from engine.api.options import Field

OWN, RESULTS = "options", "results"

_FIRST = ("model", "dataset")
_SHARED: Mapping[str, Collection[str]] = {
    "which rows": ("columns", "dataset_config", "split", "limit", "shuffle", "seed"),
    RESULTS: ("keep_inputs",),
    "cost": ("max_cost", "price", "batch", "reuse"),
    "stopping early": STOPPING_OPTIONS,
    "what is sent to the model": (
        *("max_tokens", "temperature", "top_p", "reasoning_effort", "extra_body"),
        *("reasoning_end", "allow_truncated"),
    ),
    "servers, rates and retries": (
        *("base_url", "n_concurrent", "rpm", "tpm", "timeout", "stream", "max_retries"),
        *("wait_for_server", "accept_refused"),
    ),
    "local models": (
        *("force_local", "chat_template", "trust_remote_code", "num_gpus", "vllm_gpu_util"),
    ),
    "machines": ("n_containers", "gpu_ids", "holders_per_gpu", "ray_address"),
    "files and publishing": (),
}


def in_sections(kind: type[Benchmark], fields: Collection[Field]) -> dict[str, list[Field]]:
    """Each heading with its fields, in the order to show them. A section may be empty."""
    # A name that the class declares again has a meaning of its own there.
    headings = _headings(_SHARED) | dict.fromkeys(get_annotations(kind), OWN)
    for pattern, heading in _headings(kind.command_line.sections).items():
        headings |= dict.fromkeys(
            fnmatch.filter([field.name for field in fields], pattern), heading
        )
    added = [heading for heading in kind.command_line.sections if heading not in _SHARED]
    sections: dict[str, list[Field]] = {heading: [] for heading in (OWN, *added, *_SHARED)}
    for field in sorted(fields, key=lambda field: _place(kind, field.name)):
        sections[headings.get(field.name, OWN)].append(field)
    return sections


def _headings(sections: Mapping[str, Collection[str]]) -> dict[str, str]:
    return {name: heading for heading, names in sections.items() for name in names}


def _place(kind: type[Benchmark], name: str) -> int:
    """The model and the data come first, and then the fields of the most specific class."""
    if name in _FIRST:
        return _FIRST.index(name) - len(_FIRST)
    declarers = (n for n, each in enumerate(kind.__mro__) if name in get_annotations(each))
    return next(declarers, len(kind.__mro__))

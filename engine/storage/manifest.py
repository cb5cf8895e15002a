"""`run.json`: what a run is, and whether a command that names its folder is the same run."""

import platform
import re
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.api.records import Decision, Stop
from engine.errors import InputError

FORMAT = 2
MANIFEST, SUMMARY = "run.json", "summary.json"
TWO_MODELS = "{} got other weights during the run, so its replies are of two models"


class Observed(Struct, kw_only=True, omit_defaults=True):
    """What a model's replies have shown."""

    answered_by: list[str] = []
    """The names that the server gave for the model that answered."""
    starts_in_reasoning: bool = False
    """Its chat template opens the reasoning, so that replies have only the closing marker."""
    windows: list[int] = []
    """The counts of tokens to which its server has cut prompts."""
    notes: dict[str, str] = {}
    """Notes for the summary, by topic."""


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    benchmark: str
    source: str | None = None
    """For a benchmark that was loaded from a file, `FILE.py:NAME`."""
    extends: str | None = None
    """For one that is not installed, the nearest of its bases that is."""
    options: dict[str, Any]
    identity: dict[str, Any]
    made_by: str = ""
    """A digest of the code, the weights and the options that made every result in the folder."""
    models: list[str] = []
    """The chat models, in order, each as `provider/name`."""
    variants: list[str] = []
    """For each, a digest of what else decides its replies: extra fields, which may be secret."""
    weights: dict[str, str] = {}
    """What is known of the weights behind a model's name."""
    served: dict[str, list[str]] = {}
    """What the user's own servers have said of the weights behind a model's name."""
    mixed: str | None = None
    """The model whose server came to have other weights during the run."""
    responder: str | None = None
    """If the last model only writes responses for the others, the prefix of its options."""
    endpoints: dict[str, list[str]] = {}
    """Every address that each model has been reached at."""
    dropped: dict[str, list[str]] = {}
    """For each model, the default parameters that were left out because it refused them."""
    observed: dict[str, Observed] = {}
    cheapest_first: list[int] = []
    """The numbers of several chat models in the order of their prices, which a replay needs."""
    draws_by_id: bool = False
    """Seeded draws go by an item's id even where that is only its row's number."""
    revisions: dict[str, str] = {}
    skipped: dict[str, int] = {}
    layouts: list[str] = []
    """How the rows were understood, where that is not the benchmark's own layout."""
    versions: dict[str, str] = {}
    started_at: float = 0.0
    """When the run was last started or resumed."""
    decision: Decision | None = None
    stopped: Stop | None = None
    upgraded: dict[str, Any] = {}
    """What `upgrade` needs to know of a folder that began in an earlier format."""

    @property
    def subjects(self) -> list[str]:
        """The models under test, as the user named them."""
        named = self.options.get(self.responder.rstrip("_") if self.responder else "model")
        return list(map(str, named)) if isinstance(named, list) else [str(named)] if named else []

    def resume_from(self, earlier: "Manifest", folder: Path) -> None:
        """Copy what the earlier manifest recorded. Raises if it is that of a different run."""
        before = {"benchmark": earlier.benchmark, **earlier.identity}
        now = {
            "benchmark": self.benchmark,
            **msgspec.json.decode(msgspec.json.encode(self.identity)),
        }
        # Only names that both know, as a benchmark may gain an option.
        for name in now:
            if name in before and before[name] != now[name]:
                change = _change(name, before[name], now[name])
                raise InputError(
                    f"{folder} holds a run whose `{name}` is {change}; "
                    "use another --out, or the same options"
                )
        if any(a != b for a, b in zip_longest(self.variants, earlier.variants, fillvalue="")):
            raise InputError(
                f"{folder} holds a run with another `extra_body`, its own or its provider's; "
                "use another --out, or the same fields"
            )
        self.refuse_other_weights(earlier, folder, "for a new run, add --fresh")
        self.served = earlier.served | self.served
        self.dropped, self.observed = earlier.dropped, earlier.observed
        self.draws_by_id, self.upgraded = earlier.draws_by_id, earlier.upgraded
        if self.made_by != earlier.made_by:  # the replies are read again, and show what still holds
            self.observed = {
                model: replace(seen, answered_by=[], notes={})
                for model, seen in earlier.observed.items()
            }
        for model, addresses in earlier.endpoints.items():
            self.endpoints[model] = list(dict.fromkeys(addresses + self.endpoints.get(model, [])))

    def with_other_weights(self, served: dict[str, list[str]]) -> str | None:
        """A model of which its servers now say something that they did not say in this run."""
        known = ((model, now) for model, now in served.items() if model in self.served)
        return next((model for model, now in known if set(now) - set(self.served[model])), None)

    def refuse_other_weights(self, earlier: "Manifest", folder: Path, advice: str) -> None:
        if earlier.mixed:
            raise InputError(f"in {folder}, {TWO_MODELS.format(earlier.mixed)}; {advice}")
        if model := earlier.with_other_weights(self.served):
            before, now = (" and ".join(each.served[model]) for each in (earlier, self))
            raise InputError(
                f"{folder} holds replies of other weights: {model} was {before}, "
                f"and its server now says {now}; {advice}"
            )


def versions() -> dict[str, str]:
    return {"async-eval-engine": version("async-eval-engine"), "python": platform.python_version()}


def _change(name: str, before: object, now: object) -> str:
    """The built-in judges record only a digest of their prompt, which tells a user nothing."""
    if name == "prompt" and re.fullmatch("[0-9a-f]{32}", str(before)):
        return "worded differently, as after a change to its template"
    return f"{before!r}, not {now!r}"

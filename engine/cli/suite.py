"""`[suite]`: turns each [[run]] into one for each model, with that model as the one under test."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from engine import plugins
from engine.analysis.names import shortened
from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.descriptions import as_text
from engine.api.second_model import SHARED
from engine.errors import InputError, unknown
from engine.storage.suite import Layout, Place

Table = Mapping[str, Any]

_OF_THE_MODELS = (
    *("temperature", "top_p", "max_tokens", "reasoning_effort", "extra_body", "reasoning_end"),
    *("base_url", "price", "rpm", "tpm", "batch"),
    *("chat_template", "trust_remote_code", "num_gpus", "vllm_gpu_util"),
)
_OF_THE_ROWS = ("dataset", "dataset_config", "split", "columns")
_OF_THE_CALLS = (*SHARED, "accept_refused", "allow_truncated")


class Cell(Struct):
    """A [[run]] for one model. Without a `place`, it writes what the column's others need."""

    model: str
    table: Table
    place: Place | None


class Suite:
    def __init__(self, written: object) -> None:
        if not isinstance(written, dict):
            raise InputError("`suite` is a table, written [suite]")
        self._shared = _with_underscores(written)
        self.models = _models_in(self._shared.pop("models", None))
        self.names: list[str] = []
        self.baselines: list[Place] = []
        for key, value in self._shared.items():
            if key not in _OF_THE_MODELS:
                raise InputError(f"[suite]: {unknown('key', key, ['models', *_OF_THE_MODELS])}")
            options.fields(ChatBenchmark)[key].convert(value)

    def column(self, table: Table, varied: Table) -> Iterator[Cell]:
        """The cells of a [[run]], for the values `varied` of its matrix."""
        kind = plugins.load("benchmarks", table["benchmark"])
        name = self._new_name(table, varied)
        table = _with_underscores({k: table[k] for k in table if k not in ("name", "matrix")})
        if table.pop("race", False):
            raise InputError("a suite scores every model in full, so it takes no `race`")
        if (subject := _subject_of(kind)) in table.keys() | varied.keys():
            raise InputError(f"leave out `{subject}`: it is each of the [suite]'s `models` in turn")
        baseline = None
        if (writer := kind.command_line.answers_from) and "answers" not in table:
            baseline = str(table.pop("baseline", self.models[0]))
            asked = table | _with_underscores(varied)
            yield Cell(baseline, self._answers_of(baseline, writer, asked), None)
        for model in self.models:
            if model == baseline:
                self.baselines.append(Place(model, name))
            else:
                yield Cell(model, self._for(model, kind, table, varied), Place(model, name))

    def layout(self, file: str) -> Layout:
        """That of the grid, once all its columns are made."""
        return Layout(
            file=file,
            started_at=time.time(),
            models=self.models,
            names=self.names,
            baselines=self.baselines,
        )

    def _for(self, model: str, kind: type[Benchmark], table: Table, varied: Table) -> Table:
        subject = _subject_of(kind)
        prefix = "" if subject == "model" else f"{subject}_"
        shared = {prefix + key: value for key, value in self._shared.items()}
        shared[f"{prefix}fixed_temperature"] = True
        known = {key: value for key, value in shared.items() if key in options.fields(kind)}
        matrix = {key: [value] for key, value in {subject: model, **varied}.items()}
        return {**known, **table, "matrix": matrix}

    def _answers_of(self, model: str, writer: str, table: Table) -> Table:
        """The run that answers the table's prompts, with the settings of the models under test."""
        prefix = f"{_subject_of(plugins.load('benchmarks', table['benchmark']))}_"
        wanted = (*_OF_THE_ROWS, *_OF_THE_CALLS, *([] if table.get("shuffle") else ["limit"]))
        own = {key: table[key] for key in wanted if key in table} | self._shared
        own |= {key.removeprefix(prefix): table[key] for key in table if key.startswith(prefix)}
        return self._for(model, plugins.load("benchmarks", writer), own | {"benchmark": writer}, {})

    def _new_name(self, table: Table, varied: Table) -> str:
        name = table.get("name", table["benchmark"].rpartition(".py:")[2])
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f"`name` is a text, which heads the run's column, and not {name!r}")
        values = (f"{key}={_short(value, table['matrix'][key])}" for key, value in varied.items())
        if (name := " ".join([name, *values])) in self.names:
            raise InputError(f"two columns are called `{name}`; give each run a `name` of its own")
        self.names.append(name)
        return name


def _with_underscores(table: Table) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _models_in(written: object) -> list[str]:
    models = [written] if isinstance(written, str) else written
    if not (isinstance(models, list) and models and all(isinstance(m, str) and m for m in models)):
        raise InputError('[suite] needs a list of `models`, such as ["lab/step-100"]')
    [(commonest, times)] = Counter(models).most_common(1)
    if times > 1:
        raise InputError(f"[suite] lists {commonest} twice")
    return models


def _subject_of(kind: type[Benchmark]) -> str:
    """The option that names the model under test."""
    fields = options.fields(kind)
    subject = next((name for name, field in fields.items() if field.option.is_subject), "model")
    if subject not in fields:
        raise InputError(f"{kind.__name__} takes no model, so it cannot be part of a suite")
    return subject


def _short(value: object, values: Sequence[object]) -> str:
    text = as_text(value)
    return text if shortened(text) == text else f"#{values.index(value) + 1}"

"""`engine.toml`: runs, their matrices, providers and limits."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine import plugins
from engine.api import options
from engine.api.benchmark import Benchmark
from engine.api.contract import check_names
from engine.api.extra_body import read_extra_body
from engine.api.models import Provider
from engine.api.options import Count, Option, Positive
from engine.calls.prices import Price
from engine.cli.planned import RUNS, Planned, beside, in_own_folders, placed, plan_run
from engine.cli.suite import Suite
from engine.core import Engine
from engine.errors import InputError
from engine.files import read_toml
from engine.running.resources import CONTAINERS
from engine.storage.suite import Layout

_MOST_RUNS = 1000
_LONGEST_VALUE = 40
_OF_A_RUN = ("benchmark", "out", "matrix")
_OF_THE_COMMAND = ("race", "json", "dry_run", "fresh", "config", "help")
_TABLES = ("run", "suite", "providers", "rewards")


class Settings(Struct, kw_only=True, frozen=True):
    """The engine's own limits: the top-level keys of `engine.toml`, and flags of every run."""

    n_concurrent: Annotated[Count, Option("API requests in flight.")] = 64
    n_containers: Annotated[
        Count | None,
        Option(f"Containers (default: {CONTAINERS}) or warm sandboxes (one a core) at once."),
    ] = None
    gpu_ids: Annotated[
        str | list[int | str] | None, Option("The GPUs to use, as 0,1 (default: all visible).")
    ] = None
    holders_per_gpu: Annotated[Count, Option("Tasks that may share one GPU.")] = 1
    ray_address: Annotated[
        str | None, Option("Evaluate on this running Ray cluster: HOST:PORT, or auto.")
    ] = None

    def engine(self, providers: Mapping[str, Provider]) -> Engine:
        listed = [self.gpu_ids] if isinstance(self.gpu_ids, str) else self.gpu_ids
        gpu_ids = None if listed is None else " ".join(map(str, listed)).replace(",", " ").split()
        limits = {name: getattr(self, name) for name in Settings.__struct_fields__}
        limits.update(gpu_ids=gpu_ids, providers=providers)
        return Engine(**limits)


class SweepSettings(Settings, kw_only=True, frozen=True):
    max_cost: Annotated[Positive | None, Option("Dollars that all the runs may spend.")] = None


class _ProviderKeys(Struct, kw_only=True):
    api: Annotated[str, msgspec.Meta(pattern="^(openai|openai-responses|anthropic)$")] = "openai"
    base_url: str | list[str] | None = None
    api_key_env: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_]\w*$")] | None = None
    n_concurrent: Count | None = None
    rpm: Positive | None = None
    tpm: Positive | None = None
    price: str | tuple[float, ...] | None = None
    extra_body: str | dict[str, Any] | None = None


class Sweep(Struct, frozen=True):
    runs: list[Planned]
    settings: SweepSettings
    providers: dict[str, Provider] = {}
    is_fresh: bool = False
    layout: Layout | None = None
    """That of its grid, if it is a suite."""


def read_config(path: Path) -> dict[str, Any]:
    """A TOML file's tables. Other formats come from plug-ins, by suffix, in the same shape."""
    suffix = path.suffix.lower().lstrip(".")
    if suffix in plugins.names("configs"):
        tables: dict[str, Any] = plugins.load("configs", suffix)(path)
        return tables
    return read_toml(path)


def plan_sweep(
    tables: Mapping[str, Any],
    overrides: Mapping[str, Any],
    root: Path | None = None,
    file: str = "",
) -> Sweep:
    """`overrides` come from flags. Each is a setting, or an option for the runs that have it.

    With a `root`, every run's folder is inside that, whatever the file says. `file` is the
    name by which a suite is told from others.
    """
    known = options.spellings(SweepSettings)
    settings = read_settings(tables, {key: overrides[key] for key in overrides if key in known})
    for_runs = {key: value for key, value in overrides.items() if key not in known}
    suite = Suite(tables["suite"]) if "suite" in tables else None
    runs: list[Planned] = []
    for number, table in enumerate(_tables(tables.get("run")), 1):
        try:
            if suite:
                runs += _columns_of(suite, table, for_runs, root)
            else:
                runs += _runs_of(table, number, for_runs, root)
        except InputError as error:
            raise InputError(f"[[run]] number {number}: {error}") from None
    runs, providers = in_own_folders(runs), read_providers(tables)
    if not suite:
        return Sweep(runs, settings, providers)
    return Sweep(_in_turn(suite, runs), settings, providers, layout=suite.layout(file))


def read_settings(tables: Mapping[str, Any], overrides: Mapping[str, Any]) -> SweepSettings:
    written = {key: value for key, value in tables.items() if key not in _TABLES}
    return options.build(SweepSettings, {**written, **overrides}, also=_TABLES)


def read_providers(tables: Mapping[str, Any]) -> dict[str, Provider]:
    providers = {}
    if not isinstance(written := tables.get("providers", {}), dict):
        raise InputError("each provider is a table, written [providers.NAME]")
    for name, table in written.items():
        try:
            if not isinstance(table, dict) or "/" in name:
                raise InputError("must be a table, with no slash in its name")
            keys = options.build(_ProviderKeys, table, quote_values=False)
            read_extra_body(keys.extra_body)
            if keys.price is not None:
                Price.parse(keys.price)
        except InputError as error:
            raise InputError(f"[providers.{name}]: {error}") from None
        providers[name] = Provider(**msgspec.structs.asdict(keys))
    return providers


def refuse_taken_names(kind: type[Benchmark]) -> None:
    check_names(kind)
    taken = {*options.fields(Settings), *_OF_A_RUN, *_OF_THE_COMMAND}
    for name in taken.intersection(kind.__struct_fields__):
        raise options.collision(kind, name)


def _tables(runs: object) -> list[dict[str, Any]]:
    if not (isinstance(runs, list) and runs and all(isinstance(run, dict) for run in runs)):
        raise InputError("there must be at least one run, each under a line [[run]]")
    return runs


def _runs_of(
    table: Mapping[str, Any], number: int, overrides: Mapping[str, Any], root: Path | None
) -> list[Planned]:
    if "race" not in table:
        return list(_cells(table, overrides, root))
    cells = list(_cells({key: table[key] for key in table if key != "race"}, overrides, root))
    if not isinstance(table["race"], bool):
        raise InputError(f"`race` is true or false, not {table['race']!r}")
    if table["race"] and len(cells) < 2:
        raise InputError("`race` needs a [run.matrix] with two or more runs")
    return [replace(cell, race=number) for cell in cells] if table["race"] else cells


def _columns_of(
    suite: Suite, table: Mapping[str, Any], overrides: Mapping[str, Any], root: Path | None
) -> Iterator[Planned]:
    if not isinstance(table.get("benchmark"), str):
        raise InputError("needs `benchmark`, a name")
    for varied in _combinations(table.get("matrix", {})):
        rival, answers = None, dict[str, Any]()
        for cell in suite.column(table, varied):
            (run,) = _cells({**cell.table, **answers}, overrides, root)
            if cell.place:
                yield placed(run, cell.place, rival)
            else:
                rival, answers = run, {"answers": {cell.model: str(run.out)}}


def _in_turn(suite: Suite, runs: list[Planned]) -> list[Planned]:
    """Rivals first, and then model by model, so that a local one's runs are open at one time.

    Columns share a rival's run only if they ask the same of it, such as the same `limit`.
    """
    baselines = {place.name: place for place in suite.baselines}
    by_folder, rivals, cells = {run.out: run for run in runs}, [], []
    for run in runs:
        if (rival := run.rival) and run.place:
            rival = replace(rival, place=baselines.get(run.place.name))
            if by_folder.get(rival.out, rival).benchmark != rival.benchmark:
                rival = beside(rival, run.place.name)
            if by_folder.setdefault(rival.out, rival) is rival:
                rivals.append(rival)
        cells.append(replace(run, rival=rival))
    cells.sort(key=lambda run: suite.models.index(run.place.model) if run.place else 0)
    return rivals + cells


def _cells(
    table: Mapping[str, Any], overrides: Mapping[str, Any], root: Path | None
) -> Iterator[Planned]:
    name, out = table.get("benchmark"), table.get("out")
    if not isinstance(name, str) or not isinstance(out, str | None):
        raise InputError("needs `benchmark`, a name; and `out`, if it is given, is a path")
    if misplaced := sorted(table.keys() & options.fields(Settings)):
        raise InputError(f"`{misplaced[0]}` is for all runs: put it above the first [[run]]")
    refuse_taken_names(kind := plugins.load("benchmarks", name))
    written = {key: value for key, value in table.items() if key not in _OF_A_RUN}
    applicable = {key: value for key, value in overrides.items() if key in options.fields(kind)}
    folder = Path(out).expanduser() if out else None
    if root and folder:
        folder = root / (folder.relative_to(RUNS) if RUNS in folder.parents else folder.name)
    matrix = table.get("matrix", {})
    for cell in _combinations(matrix):
        benchmark = options.build(
            kind, {**written, **cell, **applicable}, also=(*_OF_A_RUN, "race")
        )
        yield _shortened(plan_run(name, benchmark, folder, root, cell), cell, matrix)


def _shortened(run: Planned, cell: Mapping[str, Any], matrix: Mapping[str, Any]) -> Planned:
    """In a title, a text such as a template becomes its first words and its place in the list."""
    title = run.title
    for key, value in cell.items():
        words = str(value).split()
        if len(words) > 1 and (len(str(value)) > _LONGEST_VALUE or "\n" in str(value)):
            start, place = " ".join(words)[: _LONGEST_VALUE // 2], matrix[key].index(value) + 1
            title = title.replace(f"={value}", f'=#{place} "{start}…"', 1)
    return replace(run, title=title)


def _combinations(matrix: object) -> Iterator[dict[str, Any]]:
    if not isinstance(matrix, dict) or not all(isinstance(v, list) and v for v in matrix.values()):
        raise InputError("each key of [run.matrix] takes a list of values")
    for count, values in enumerate(product(*matrix.values())):
        if count == _MOST_RUNS:
            raise InputError(f"the matrix has more than {_MOST_RUNS} runs")
        yield dict(zip(matrix, values, strict=True))

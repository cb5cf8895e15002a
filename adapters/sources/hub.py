"""A Hub data set, or a local folder laid out as one. Each row gains its split, as `__split__`."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import HfApi, constants
from huggingface_hub.utils import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from engine.datasets.sources import Location, RawRow
from engine.errors import InputError, describe

_ONE_AT_A_TIME = threading.Lock()
_FOR_EVALUATION = ("test", "validation", "valid", "val", "dev")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def read(location: Location) -> Iterator[RawRow]:
    try:
        with _configured(location.endpoint):
            splits = _load(location)
    except InputError:
        raise
    except Exception as error:  # the libraries raise a dozen unrelated kinds
        if "Config name is missing" in str(error):
            choices = re.sub(r"(?s).*?\[(.*?)\].*", r"\1", str(error)).replace("'", "")
            raise InputError(
                f"{location.name} has several configs; give one as --dataset-config: {choices}"
            ) from None
        where = (
            "as a data set" if Path(location.name).is_dir() else "from the Hub, nor is it a file"
        )
        raise InputError(f"{location.name}: cannot be loaded {where}: {describe(error)}") from error
    for split in _chosen(location, list(splits)):
        for number, row in enumerate(splits[split], 1):
            yield f"{location.name} ({split}): row {number}", {**row, "__split__": split}


def _chosen(location: Location, splits: list[str]) -> list[str]:
    """Training rows are never mixed with others unasked. Splits without any are subsets."""
    name, listed = location.split, ", ".join(splits)
    if name in splits:
        return [str(name)]
    if name == "all" or (not name and len(splits) == 1):
        return splits
    if name:
        raise InputError(f"{location.name} has no split `{name}`: {listed}")
    if meant := next((each for each in _FOR_EVALUATION if each in splits), None):
        location.layout = f"the split `{meant}`"
        return [meant]
    if any("train" in each for each in splits):
        raise InputError(f"{location.name} has several splits; give one as --split: {listed}")
    return splits


@contextmanager
def _configured(endpoint: str | None) -> Iterator[None]:
    """Change the libraries' process-wide settings for one load, and then put them back."""
    wanted = {
        "HF_UPDATE_DOWNLOAD_COUNTS": False,  # reports to a counter even when the files are local
        "USE_PARQUET_EXPORT": False,  # asks a second host, which a mirror lacks
        **({"HF_ENDPOINT": endpoint.rstrip("/")} if endpoint else {}),
    }
    with _ONE_AT_A_TIME, ExitStack() as restore:
        for name, value in wanted.items():
            restore.callback(setattr, datasets.config, name, getattr(datasets.config, name))
            setattr(datasets.config, name, value)
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            restore.callback(datasets.enable_progress_bars)
        if not are_progress_bars_disabled():
            disable_progress_bars()
            restore.callback(enable_progress_bars)
        yield


def _load(location: Location) -> Mapping[str, Any]:
    folder = Path(location.name)
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        saved = datasets.load_from_disk(location.name)
        return saved if isinstance(saved, Mapping) else {location.split or "train": saved}
    if folder.is_dir():
        return _load_from(location.name, location, location.revision)
    if constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE:
        return _load_cached(location)
    # Pinned, so that `run.json` can say exactly what was read.
    hub = HfApi(endpoint=datasets.config.HF_ENDPOINT, token=location.token)
    location.commit = hub.dataset_info(location.name, revision=location.revision, timeout=30).sha
    loaded = _load_from(location.name, location, location.commit or location.revision)
    _remember_commit(location)
    return loaded


def _load_from(name: str, location: Location, revision: str | None = None) -> Mapping[str, Any]:
    files = {location.split or "train": location.file} if location.file else None
    loaded: Mapping[str, Any] = datasets.load_dataset(
        name, location.config, data_files=files, revision=revision, token=location.token
    )
    return loaded


def _cache_of(location: Location) -> Path:
    """The set's folder, in the layout that the Hub's client documents for its cache."""
    return Path(constants.HF_HUB_CACHE, f"datasets/{location.name}".replace("/", "--"))


def _reference(location: Location) -> Path:
    """The file in which the Hub's cache keeps the commit of a branch or tag."""
    return _cache_of(location) / "refs" / (location.revision or "main")


def _remember_commit(location: Location) -> None:
    """Record the branch's commit in the cache, which the library skips for a pinned load."""
    if location.commit and location.commit != location.revision:
        with suppress(OSError):  # the cache may be read-only
            _reference(location).parent.mkdir(parents=True, exist_ok=True)
            _reference(location).write_text(location.commit)


def _load_cached(location: Location) -> Mapping[str, Any]:
    """Load the revision from the cache. Offline, the library would ignore revision and file."""
    commit = location.commit = _cached_commit(location)
    if commit is None:
        return _load_from(location.name, location)
    if not location.file:
        with suppress(ConnectionError, ValueError):
            latest = _load_from(location.name, location)
            files = (file["filename"] for split in latest.values() for file in split.cache_files)
            if all(commit in file for file in files):
                return latest
    if not (snapshot := _cache_of(location) / "snapshots" / commit).is_dir():
        raise _not_cached(location)
    return _load_from(str(snapshot), location)


def _cached_commit(location: Location) -> str | None:
    if _COMMIT.fullmatch(location.revision or ""):
        return location.revision
    if _reference(location).is_file():
        return _reference(location).read_text().strip()
    snapshots = list(_cache_of(location).glob("snapshots/*"))
    if location.revision in (None, "main"):
        # Another program filled the cache, and left no word of which commit is the latest.
        holding = [each for each in snapshots if location.file and (each / location.file).exists()]
        return max(holding, key=lambda each: each.stat().st_mtime).name if holding else None
    short = str(location.revision)
    if len(short) >= 7 and (found := [s.name for s in snapshots if s.name.startswith(short)]):
        return found[0]
    raise _not_cached(location)


def _not_cached(location: Location) -> InputError:
    return InputError(
        f"{location.name}: the revision `{location.revision or 'main'}` is not in the cache, and "
        "HF_HUB_OFFLINE is set; check its spelling, or load it once online"
    )

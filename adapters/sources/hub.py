"""A Hub data set, or a local folder laid out as one. Each row gains its split, as `__split__`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import HfApi, constants

from engine.data import Location, RawRow
from engine.errors import InputError, describe


def read(location: Location) -> Iterator[RawRow]:
    try:
        splits = _load(location)
    except Exception as error:  # the libraries raise a dozen unrelated kinds
        where = (
            "as a data set" if Path(location.name).is_dir() else "from the Hub, nor is it a file"
        )
        raise InputError(f"{location.name}: cannot be loaded {where}: {describe(error)}") from error
    if location.split and location.split not in splits:
        raise InputError(f"{location.name} has no split `{location.split}`: {', '.join(splits)}")
    for split in [location.split] if location.split else splits:
        for number, row in enumerate(splits[split], 1):
            yield f"{location.name} ({split}): row {number}", {**row, "__split__": split}


def _load(location: Location) -> Mapping[str, Any]:
    # Left on, this reports to a download counter even when the files are local.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    if location.endpoint:
        datasets.config.HF_ENDPOINT = location.endpoint
    folder = Path(location.name)
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        saved = datasets.load_from_disk(location.name)
        return saved if isinstance(saved, Mapping) else {location.split or "train": saved}
    if not folder.is_dir():
        location.commit = _commit(location)
    revision = location.commit or location.revision
    files = {location.split or "train": location.file} if location.file else None
    loaded: Mapping[str, Any] = datasets.load_dataset(
        location.name, data_files=files, revision=revision, token=location.token
    )
    return loaded


def _commit(location: Location) -> str | None:
    """Pin the revision, so that `run.json` can say exactly what was read."""
    if constants.HF_HUB_OFFLINE:
        return None
    hub = HfApi(endpoint=location.endpoint, token=location.token)
    return hub.dataset_info(location.name, revision=location.revision, timeout=30).sha

"""The Hugging Face Hub: data sets of results, and scores on a model's card."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import (
    CommitOperationAdd,
    EvalResult,
    HfApi,
    ModelCardData,
    RepoCard,
    get_token,
)
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from engine.errors import InputError, RunStopped, describe
from engine.text import redact

_CARD = "README.md"
_ROWS = "data/train.jsonl"
_DATASET_METADATA = f"""\
---
configs:
- config_name: default
  data_files:
  - split: train
    path: {_ROWS}
---
"""


def check(repositories: Iterable[str]) -> None:
    """Refuse what is sure to fail, without a request."""
    if not get_token():
        raise InputError("publishing to the Hub needs a token: set HF_TOKEN")
    for repository in repositories:
        try:
            validate_repo_id(repository)
        except HFValidationError as error:
            raise InputError(f"{repository!r} cannot name a Hub repository: {error}") from None


def upload_files(repository: str, files: Mapping[str, Path | bytes]) -> str:
    """Add files to a data set in one commit, and return its address. A new one is private."""
    with _publishing(repository) as hub:
        # The answer names the owner, where `repository` leaves that to the token.
        created = hub.create_repo(repository, repo_type="dataset", private=True, exist_ok=True)
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        hub.create_commit(
            created.repo_id, additions, repo_type="dataset", commit_message="Add evaluation results"
        )
    return str(created)


def push_dataset(repository: str, rows: Iterable[Mapping[str, Any]], card: str) -> str:
    encode = msgspec.json.Encoder().encode
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        file.writelines(encode(row) + b"\n" for row in rows)
        file.flush()
        readme = (_DATASET_METADATA + card).encode()
        return upload_files(repository, {_ROWS: Path(file.name), _CARD: readme})


def add_to_card(model: str, revision: str | None, results: Sequence[Mapping[str, Any]]) -> str:
    """Merge results, given as the fields of `EvalResult`, into a model's card."""
    with _publishing(model) as hub:
        # Naming the parent makes the commit fail, rather than undo an edit made meanwhile.
        parent = hub.model_info(model, revision=revision).sha
        card = RepoCard(_card_text(hub, model, parent), ignore_metadata_errors=True)
        evaluated = [EvalResult(**result) for result in results]
        added = ModelCardData(model_name=model.rpartition("/")[2], eval_results=evaluated)
        (entry,) = added.to_dict()["model-index"]  # type: ignore[no-untyped-call]
        index = card.data.get("model-index") or [{**entry, "results": []}]
        for result in entry["results"]:
            _merge(index[0].setdefault("results", []), result)
        card.data["model-index"] = index
        hub.create_commit(
            model,
            [CommitOperationAdd(_CARD, str(card).encode())],
            commit_message="Add evaluation results",
            revision=revision,
            parent_commit=parent,
        )
    return f"{hub.endpoint}/{model}"


def _card_text(hub: HfApi, model: str, commit: str | None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = hub.hf_hub_download(model, _CARD, revision=commit, cache_dir=folder)
        except EntryNotFoundError as error:
            if isinstance(error, FileNotFoundError):
                raise  # the Hub did not answer, so there may well be a card
            return "---\n{}\n---\n"
        return Path(path).read_bytes().decode()


def _merge(results: list[dict[str, Any]], new: dict[str, Any]) -> None:
    """Replace only the same metric of the same task on the same data."""
    for result in results:
        if all(result.get(key, {}).get("type") == new[key]["type"] for key in ("task", "dataset")):
            replaced = {metric["type"] for metric in new["metrics"]}
            kept = [old for old in result.get("metrics", []) if old.get("type") not in replaced]
            result["metrics"] = kept + new["metrics"]
            return
    results.append(new)


@contextmanager
def _publishing(repository: str) -> Iterator[HfApi]:
    try:
        yield HfApi()
    except Exception as error:  # the library raises its own, its HTTP client's and YAML's
        reason = redact(" ".join(describe(error).split()), [get_token() or ""])
        raise RunStopped(f"cannot publish to {repository} on the Hub: {reason}") from error

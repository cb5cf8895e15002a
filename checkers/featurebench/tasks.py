"""A row of the data set, as a task."""

import os
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from engine.api.sandbox import names_registry
from engine.datasets.rows import Row

T = TypeVar("T")

TESTBED = "/testbed/"
_SIZE = r"^(\d+(?:\.\d+)?) ?([kKmMgGtT]?)(?:i?[bB])?$"

_ID = re.compile(r"[^/\\\x00-\x1f]+\.lv[12]")
_LONGEST_FILE_NAME = 255
_IMAGE = re.compile(r"\w[\w.:/@-]*", re.ASCII)
_VARIABLE = re.compile(r"(-ee?) +([^=\s]+) *=(.*)", re.DOTALL)
_COMMAND = "pytest -rA -p no:cacheprovider --color=no"
_OWN_COMMANDS = {"pydantic/pydantic": "pytest -rA -v --color=no"}


class TaskRow(Struct, frozen=True):
    """A row of the data set. Lists and settings may be JSON text, as they are in a table."""

    instance_id: str
    repo: str
    fail_to_pass: list[str] | str = field(name="FAIL_TO_PASS")
    pass_to_pass: list[str] | str | None = field(name="PASS_TO_PASS", default=None)
    patch: str | None = None
    test_patch: str | None = None
    image_name: str | None = None
    instance_image: str | None = None
    repo_settings: dict[str, Any] | str | None = None
    problem_statement: str | None = None


class _RunArguments(Struct):
    cuda_visible_num: Any = msgspec.UNSET
    cuda_visible_devices: Any = None
    number_once: Any = 1
    shm_size: Annotated[str, Meta(pattern=_SIZE)] | int | None = None


class _DockerSpecs(Struct):
    run_args: _RunArguments | None = None
    custom_docker_args: list[Any] | None = None


class _Settings(Struct):
    test_cmd: str | None = None
    timeout_run: Annotated[float, Meta(ge=0)] | None = None
    timeout_one: float | None = 10
    use_uv: bool | None = False
    docker_specs: _DockerSpecs | None = None


class Task(Struct, frozen=True, kw_only=True):
    """What is needed to run one task. Its test files are relative to the testbed."""

    level: int
    repo: str
    image: str
    gpus: int
    shared_memory: int | None
    environment: dict[str, str]
    exports: list[str]
    mask: str
    test_patch: str
    targets: list[str]
    others: list[str]
    command: str
    timeout: float

    @property
    def test_files(self) -> list[str]:
        """The files that are run, the target first."""
        return [self.targets[0], *(self.others if self.level == 1 else ())]


def level_of(instance_id: str) -> int:
    return int(instance_id[-1])


def size_in_bytes(size: str | int | None) -> int | None:
    """A size as Docker writes it, such as 512m or 8g."""
    if isinstance(size, str) and (found := re.match(_SIZE, size)):
        return int(float(found[1]) * 1024 ** " kmgt".index(found[2].lower() or " "))
    return size if isinstance(size, int) else None


def check_id(row: Row[TaskRow]) -> str:
    """The id, which becomes the name of a folder."""
    name = row.value.instance_id
    if not _ID.fullmatch(name) or len(name.encode(errors="replace")) > _LONGEST_FILE_NAME:
        raise row.error(f"`instance_id` {name!r} must be a file name that ends in .lv1 or .lv2")
    return name


def read_task(row: Row[TaskRow]) -> Task:
    value = row.value
    settings = _embedded(row, "repo_settings", value.repo_settings or {}, _Settings)
    docker = settings.docker_specs or _DockerSpecs()
    arguments = docker.run_args or _RunArguments()
    if not (targets := _test_files(row, "FAIL_TO_PASS", value.fail_to_pass)):
        raise row.error("`FAIL_TO_PASS` names no test file")
    return Task(
        level=level_of(value.instance_id),
        repo=value.repo,
        image=_image(row),
        gpus=_gpus(arguments),
        shared_memory=size_in_bytes(arguments.shm_size),
        environment=dict(_variables(docker, "-e")),
        exports=[f"export {name}={text}" for name, text in _variables(docker, "-ee")],
        mask=value.patch or "",
        test_patch=value.test_patch or "",
        targets=targets,
        others=_test_files(row, "PASS_TO_PASS", value.pass_to_pass),
        command=_command(value.repo, settings),
        timeout=settings.timeout_run or 600.0,
    )


def _embedded(row: Row[TaskRow], column: str, value: object, kind: type[T]) -> T:
    try:
        if isinstance(value, str):
            return msgspec.json.decode(value, type=kind, strict=False)
        return msgspec.convert(value, kind, strict=False)
    except msgspec.DecodeError as error:
        raise row.error(f"`{column}`: {error}") from None


def _test_files(row: Row[TaskRow], column: str, value: list[str] | str | None) -> list[str]:
    is_one_file = isinstance(value, str) and value and not value.lstrip().startswith("[")
    names = _embedded(row, column, [value] if is_one_file else value or [], list[str])
    paths = [PurePosixPath(name.removeprefix(TESTBED).lstrip("/")) for name in names]
    for name, path in zip(names, paths, strict=True):
        if "\0" in name or ".." in path.parts or not path.parts:
            raise row.error(f"`{column}`: {name!r} is not a file inside {TESTBED}")
    return [str(path) for path in paths]


def _image(row: Row[TaskRow]) -> str:
    name, old_name = row.value.image_name, row.value.instance_image
    image = (name or (old_name and f"libercoders/{old_name}") or "").strip().lower()
    if not _IMAGE.fullmatch(image):
        raise row.error(f"`image_name` must name an image, not {name or old_name!r}")
    image = image.removeprefix("docker.io/")
    prefix = os.environ.get("FEATUREBENCH_IMAGE_PREFIX", "").strip(" /").lower()
    return image if names_registry(image) else f"{prefix or 'docker.io'}/{image}"


def _gpus(arguments: _RunArguments) -> int:
    wanted, count = arguments.cuda_visible_num, arguments.number_once
    wanted = arguments.cuda_visible_devices if wanted is msgspec.UNSET else wanted
    if not (wanted > 0 if isinstance(wanted, int) else wanted):
        return 0
    return count if isinstance(count, int) and count > 0 else 1


def _variables(docker: _DockerSpecs, flag: str) -> list[tuple[str, str]]:
    matches = (_VARIABLE.fullmatch(str(argument)) for argument in docker.custom_docker_args or ())
    return [
        (found[2], found[3])
        for found in matches
        if found and found[1] == flag and found[2].lower() not in ("http_proxy", "https_proxy")
    ]


def _command(repo: str, settings: _Settings) -> str:
    command = (_OWN_COMMANDS.get(repo) or settings.test_cmd or _COMMAND).strip()
    if settings.timeout_one and settings.timeout_one > 0:
        command += f" --timeout={settings.timeout_one:g}"
    return f"uv run {command}" if settings.use_uv and not command.startswith("uv run ") else command

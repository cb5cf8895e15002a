import gc
import inspect
import logging
import os
import re
from contextlib import nullcontext
from pathlib import Path

import coverage
import pytest

from tests.support import need
from tests.support.clock import virtual_time
from tests.support.provider import Provider

_PROVIDERS_VARIABLES = re.compile(
    r"(OPENAI|ANTHROPIC|AZURE_OPENAI|GEMINI|GOOGLE|TOGETHER|OPENROUTER)_.*"
)
_SLOW_FILES = re.compile(r"tests/(adapters/(ray|docker)|checkers/featurebench|test_docs)")


def pytest_collection_modifyitems(items):
    """Slow files go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: not _SLOW_FILES.search(item.path.as_posix()))


def pytest_sessionfinish():
    """A worker that is slow to exit is killed, which would lose what it has measured."""
    if measuring := coverage.Coverage.current():
        measuring.save()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _clock(request):
    is_marked = request.node.get_closest_marker("virtual_time")
    is_async = inspect.iscoroutinefunction(request.function)
    with virtual_time() if is_marked and is_async else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _apart_from_the_users_own(monkeypatch, tmp_path):
    """No test sees a real key, uses the user's proxy or Docker, or writes into the checkout."""
    for name in filter(_PROVIDERS_VARIABLES.fullmatch, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    if "ENGINE_TEST_BASE_IMAGE" not in os.environ:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{os.devnull}")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A command that runs in this process takes the engine's logger over."""
    log = logging.getLogger("engine")
    yield
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _garbage_collector_as_it_was():
    """Such a command also freezes the heap, in which Hypothesis then cannot find its objects."""
    thresholds = gc.get_threshold()
    yield
    gc.unfreeze()
    gc.set_threshold(*thresholds)


@pytest.fixture(autouse=True, scope="session")
def _apart_from_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets and reference results."""
    folder = os.environ.get("ENGINE_TEST_DATA")
    return Path(need(folder, "set ENGINE_TEST_DATA to the folder of reference data"))


@pytest.fixture
def provider():
    with Provider() as server:
        yield server

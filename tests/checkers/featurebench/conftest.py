import pytest

from tests.support.docker import image

collect_ignore = ["image"]


@pytest.fixture(scope="session")
def task_image():
    return image("TASK")

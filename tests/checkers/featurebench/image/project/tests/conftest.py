import pytest


@pytest.fixture
def bill():
    return 1000

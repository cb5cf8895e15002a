import pytest
from ledger.shares import split


def test_even(bill):
    assert split(bill, 4) == [250] * 4


@pytest.mark.parametrize("people", [3, 7], ids=["odd - three", "odd - seven"])
def test_no_cent_is_lost(bill, people):
    assert sum(split(bill, people)) == bill


def test_nobody(bill):
    with pytest.raises(ValueError, match="nobody"):
        split(bill, 0)


@pytest.mark.skip(reason="there is one currency")
def test_currencies():
    raise AssertionError


@pytest.mark.xfail(reason="shares are equal")
def test_weights(bill):
    assert split(bill, [1, 3]) == [250, 750]

from ledger.money import parse


def test_whole_units():
    assert parse("12") == 1200

from ledger.money import parse, show


def test_parse():
    assert parse("12.5") == 1250


def test_show():
    assert show(1205) == "12.05"

import pytest

from checkers.code.outputs import is_same_output


@pytest.mark.parametrize(
    ("actual", "expected", "is_same"),
    [
        ("1 \r\n2\n\n", "1\n2", True),
        ("1\n2", "1", False),
        ("1\n3", "1\n2", False),
        ("1 2", "1\n2", False),
        ("Case 1: 0.33333333", "Case 1:  0.333333333333", True),
        ("0.3334", "0.333333", False),
        ("2.0", "2", True),
        ("2.0000001", "2", False),
        ("100000000000000001", "100000000000000000", False),
        ("7", "007", False),
        ("nan", "0.5", False),
        ("1e999", "0.5", False),
        ("# #", "#  #", False),
        ("", "0", False),
    ],
)
def test_outputs_are_compared_line_by_line(actual, expected, is_same):
    assert is_same_output(actual, expected) is is_same

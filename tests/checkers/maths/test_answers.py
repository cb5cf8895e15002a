import time
from itertools import product

import pytest
from math_verify import verify

from checkers.maths import plain, symbolic
from checkers.maths.answers import answer_in


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"So $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (r"\boxed{5}. Wait, that is wrong: \boxed{7}. The answer is 9", "7"),
        (r"$x = \boxed{1}$ or $x = \boxed{-2}$", "1, -2"),
        (r"\boxed{\{1, 2\}}, in \boxed{} as asked", r"\{1, 2\}"),
        (r"It is $\boxed 9$.", "9"),
        (r"The answer is 4, so \boxed{", "4"),
        ("3 + 4 = 7\n#### 1,234", "1,234"),
        ("#### 1. Add them\nWe get 12 eggs.", "12"),
        ("The answer is 18 eggs in 2 days.", "18"),
        ("The answer is **$1,200.50** a month.", "$1,200.50"),
        ("The answer is 18. This answer is consistent with 2 checks.", "18"),
        ("**Final Answer:** Janet sells 9 eggs and makes $18 per day.", "$18"),
        ("Answer: First, 16 - 3 = 13 are left.\nThen 13 * 2 = 26 dollars.", "26"),
        ("**Final Answer**\n\\[\nx^2 + 1\n\\]\nDone in 2 steps.", "\\[\nx^2 + 1\n\\]"),
        ("The final answer is $\\sqrt{2}$. I hope it is correct.", r"$\sqrt{2}$"),
        (r"The answer is 5\sqrt{2} units.", r"5\sqrt{2}"),
        ("The answer is 5 or 6 apples.", "5 or 6"),
        ("The answer is 3/4 of the 8 pies.", "3/4"),
        ("The answer is -3.", "-3"),
        ("The answer is 12 000 (twelve thousand).", "12 000"),
        ("Sure, 2 steps. <answer> 42 </answer> Ask 3 more", "42"),
        ('{"steps": 3, "answer": 42}', "42"),
        ("It costs $5 for one and $18 for all.", "$18"),
        ("It is 102!", "102"),
        ("f(x) = 2x", "f(x) = 2x"),
        ("所以一共有18个。", "18"),
        ("I don't know what the answer is.", None),
        ("Hmm.", None),
        ("The answer is not 18.", None),
        ("So she has 18, not 19.", "18"),
    ],
)
def test_the_answer_that_is_read(text, answer):
    assert answer_in(text) == answer


def test_words_are_an_answer_only_where_the_gold_has_some():
    assert answer_in("She ran 5 km. The answer is Evelyn.", in_words=True) == "Evelyn"
    assert answer_in("Evelyn", in_words=True) == "Evelyn"
    assert answer_in("I do not know how to do it.", in_words=True) is None


@pytest.mark.parametrize(
    "piece", [r"\boxed{", r"\boxed{1} ", "answer is ", "$", r"\(", "1", "1 + ", " ", "{", "a", "\n"]
)
def test_no_response_holds_up_the_loop(piece):
    def seconds(text):
        began = time.thread_time()
        answer_in(text, in_words=True)
        return time.thread_time() - began

    prose = seconds("It has 3 of them. " * 20_000)
    assert seconds("The answer: " * 8 + piece * (360_000 // len(piece))) < 100 * prose


@pytest.mark.parametrize(
    ("gold", "answer", "is_equal"),
    [
        (r"\frac{1}{2}", "0.5", True),
        (r"\frac{1}{3}", "0.3333333", True),
        ("10,\\!080", "10080", True),
        ("10000", "10{,}000", True),
        (r"2\sqrt{2}", "2√2", True),
        ("x^2 - 1", r"\[(x-1)(x+1)\]", True),
        ("12000", "12 000", True),
        ("１２", r"12", True),
        ("1e-05", "0.00001", True),
        ("6", "6 cm^2", True),
        ("18", r"\textbf{(B) }18", True),
        ("25", r"25\%", True),
        ("18", r"18 \text{ dollars}", True),
        (r"\text{Evelyn}", "Evelyn", True),
        ("1.5", "1 1/2", True),
        ("5.5", "1 1/2", False),
        ("5", "5 or 6", False),
        ("0.0000001", "0.0000002", False),
        (r"\frac{1}{2}", r"\frac{1}{2} + )(", False),
        (r"\frac{1}{", "1", None),
    ],
)
def test_what_is_equal(gold, answer, is_equal):
    assert symbolic.compare(gold, answer).is_equal is is_equal


def test_sympy_cannot_evaluate_a_models_text(tmp_path, monkeypatch):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    for answer in (code, rf"\text{{{code}}}", rf"\variable{{{code}}}", rf"x_{{{code}}} + 1"):
        assert symbolic.compare("x + 1", answer).is_equal is False
    # Should any path of the parser hand its text to SymPy, that is refused.
    monkeypatch.setattr(symbolic, "parse", lambda *_, **__: [symbolic.sympy.sympify(code)])
    with pytest.raises(ValueError, match="only a numeral"):
        symbolic.compare("y + 7", "y")
    assert not (tmp_path / "ran").exists()


ARITHMETIC = [
    *("2", "2.0", "-2", "0.5", "1/2", r"\dfrac{1}{2}", r"2\frac{1}{2}", "2.5", "1,000", "10^3"),
    *(r"2\sqrt{2}", r"\sqrt{8}", r"\frac{\pi}{2}", r"1/2\pi", r"\pi/2", "-2^2", "-4", r"2^\circ"),
    *("1, 2", "2, 1", "(1, 2)", "(2, 1)", "[1, 2]", "(1, 2), (3, 4)", r"$(3,4)$,\ $(1,2)$", "2, 2"),
    *("2 1/2", "10.5", "1"),
    *("10^{100}", "10^{100} + 2", "10^{100} + 2 - 10^{100}", r"2\%", "0.02", r"\sqrt{-4}", "1/0"),
]


def test_the_shortcut_for_arithmetic_gives_math_verifys_verdicts():
    found = {pair: plain.compare(*pair) for pair in product(ARITHMETIC, repeat=2)}
    settled = {pair: each.is_equal for pair, each in found.items() if each}
    assert len(settled) > len(found) / 2
    assert settled == {
        (gold, answer): verify(*map(symbolic._parsed, (gold, answer)), timeout_seconds=None)
        for gold, answer in settled
    }

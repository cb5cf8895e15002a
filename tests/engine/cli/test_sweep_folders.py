"""Raising the cap on replies in a sweep, whose folders are named by their options."""

from pathlib import Path

import pytest

from engine.cli.main import main
from tests.support import pairs, write_jsonl
from tests.support.provider import completion, user_text


@pytest.fixture
def sweep(provider):
    """Runs a sweep in which one row of four needs 10,000 tokens. Returns the caps that it sent."""

    def respond(body):
        is_cut = "Question 0" in user_text(body) and body["max_tokens"] < 10_000
        return completion("", "length") if is_cut else "[[A]]"

    def run(keys):
        provider.bodies.clear()
        head = 'benchmark = "rewardbench-gen"\ndataset = "pairs.jsonl"'
        Path("engine.toml").write_text(f'[[run]]\n{head}\nbase_url = "{provider.url}"\n{keys}')
        assert main(["run"]) == 0
        return sorted(body["max_tokens"] for body in provider.bodies)

    provider.respond = respond
    write_jsonl("pairs.jsonl", pairs(4))
    return run


MODELS = '[run.matrix]\nmodel = ["gpt-a", "gpt-b"]'


@pytest.mark.parametrize("first", ["", "max_tokens = 100\n"])
def test_a_raised_cap_goes_on_in_the_same_folders(sweep, first):
    assert len(sweep(first + MODELS)) == 8
    assert sweep(f"max_tokens = 9000\n{MODELS}") == [9000] * 2
    assert sweep(f"max_tokens = 20_000\n{MODELS}") == [20_000] * 2
    assert sweep(f"max_tokens = 20_000\n{MODELS}") == []
    assert len(list(Path("runs").glob("*/run.json"))) == 2


@pytest.mark.parametrize("out", ["", 'out = "mine"\n'])
def test_caps_in_a_matrix_each_keep_a_folder(sweep, out):
    matrix = f'model = "gpt-a"\n{out}[run.matrix]\nmax_tokens = '
    assert len(sweep(f"{matrix}[100, 200]")) == 8
    assert sweep(f"{matrix}[100, 400]") == [400] * 4
    assert sweep(f"{matrix}[100, 400, 800]") == [800] * 4
    assert sweep(f"{matrix}[100, 400, 800]") == []


def test_another_option_has_a_folder_of_its_own(sweep):
    sweep('model = "gpt-a"\nmax_tokens = 200')
    assert sweep('model = "gpt-a"\nmax_tokens = 400\ntemperature = 0.5') == [400] * 4


def test_runs_that_differ_only_in_their_cap_have_a_folder_each(sweep, provider):
    second = f'benchmark = "rewardbench-gen"\ndataset = "pairs.jsonl"\nbase_url = "{provider.url}"'
    both = (
        f'model = "gpt-a"\nmax_tokens = 100\n[[run]]\n{second}\nmodel = "gpt-a"\nmax_tokens = 200'
    )
    assert sweep(both) == [100] * 4 + [200] * 4
    assert sweep(both) == []

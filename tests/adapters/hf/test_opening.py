"""What is checked before any weights, or torch itself, are loaded."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from adapters.hf.families import BUILT_IN, NOT_BUILT_IN
from adapters.hf.registry import find_recipe
from adapters.local.settings import Settings
from engine import InputError
from tests.adapters.hf.tiny import PAIRS
from tests.support import ROOT, engine, write_jsonl


def python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=170)


@pytest.mark.parametrize(
    ("benchmark", "model", "extra"),
    [
        ("rewardbench", "org/model", "models"),
        ("rewardbench-gen", "hf/org/model", "models"),
        ("rewardbench", "vllm/org/model", "vllm"),
        ("rewardbench-gen", "vllm/org/model", "vllm"),
    ],
)
def test_a_missing_extra_is_one_line_with_the_command(benchmark, model, extra):
    code = """
        import sys
        sys.modules["torch"] = sys.modules["vllm"] = None
        from engine.cli.main import main
        sys.exit(main())
    """
    dataset = write_jsonl("pairs.jsonl", PAIRS)
    done = python(code, "run", benchmark, "--model", model, "--dataset", dataset)
    [line] = done.stderr.splitlines()
    assert (done.returncode, f'pip install ".[{extra}]"' in line) == (2, True)


def test_the_baseline_and_the_registry_import_no_torch():
    done = python(
        f"""
        import sys, anyio, adapters.hf, adapters.vllm
        from checkers import RewardBench
        from engine import Engine
        summary = anyio.run(Engine().run, RewardBench(model="baseline/length", dataset={PAIRS}))
        print(summary.counts.scored, {{"torch", "transformers"}} & set(sys.modules))
        """
    )
    assert done.stdout == "3 set()\n", done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "./absent"], "./absent: no such folder"),
        (["--model", "org/m", "--chat_template", "tulu2"], "did you mean `tulu`?"),
        (["--model", "llm-blender/PairRM-hf"], "needs a recipe that is not built in"),
    ],
)
def test_bad_options_are_refused_before_a_download(transformers, flags, message):
    done = engine("run", "rewardbench", "--dataset", write_jsonl("pairs.jsonl", PAIRS), *flags)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not Path("runs").exists()


def test_an_entry_point_adds_a_model_or_replaces_a_built_in_one():
    Path("mine.py").write_text("from adapters.hf import Recipe\nRECIPE = Recipe(name='mine')")
    (package := Path("mine-1.dist-info")).mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[async_eval_engine.reward_recipes]\n"
        "me/model = mine:RECIPE\nopenbmb/UltraRM-13b = mine:RECIPE\n"
    )
    done = python(
        """
        from adapters.hf.registry import Settings, find_recipe
        for model in ("me/model", "openbmb/UltraRM-13b", "Qwen/WorldPM-72B", "me/other"):
            print(find_recipe(Settings(model=model)).name)
        print(find_recipe(Settings(model="me/other", recipe="mine:RECIPE")).name)
        """
    )
    assert done.stdout.split() == ["mine", "mine", "Qwen/WorldPM-72B", "default", "mine"]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("openbmb/UltraRM-13", "did you mean `openbmb/UltraRM-13b`"),
        ("absent.py:RECIPE", "absent.py:RECIPE cannot be loaded"),
        (f"{ROOT}/examples/reward_model.py:ABSENT", "must be an adapters.hf.Recipe"),
        (print, "must be an adapters.hf.Recipe"),
    ],
)
def test_a_wrong_recipe_is_named(recipe, message):
    with pytest.raises(InputError, match=message):
        find_recipe(Settings(model="org/model", recipe=recipe))


def test_the_manual_lists_every_known_model():
    manual = (ROOT / "docs/reward-models.md").read_text()
    assert [model for model in [*BUILT_IN, *NOT_BUILT_IN] if model not in manual] == []

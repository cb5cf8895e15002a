"""The package as a newcomer gets it: outside the checkout, with a plug-in beside it."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, need


def run(*command):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_and_finds_a_plug_in(tmp_path, source):
    uv = need(shutil.which("uv", path=ROOT / ".tools/bin"), "run `make install` to get uv")
    if source == "wheel":
        run(uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    else:
        need((ROOT / ".git").exists() and shutil.which("git"), "this is not a git checkout")
        package = f"git+{ROOT.as_uri()}"
    run(uv, "venv", "--quiet", "--python", sys.executable, "env")
    run(uv, "pip", "install", "--quiet", "--python", "env", package, ROOT / "examples/plugin")
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))

    engine = tmp_path / "env/bin/engine"
    run(engine, "init")
    assert "66.67" in run(engine, "run", "--n-concurrent", 64)
    run(engine, "report", "runs/baseline")
    summary = json.loads(
        run(engine, "run", "sums", "--model", "calculator/exact", "--count", 7, "--json")
    )
    assert (summary["counts"]["scored"], summary["metrics"]["accuracy"]["value"]) == (7, 1)
    run(engine, "init", "--guides", "tour")
    assert "simulated/large" in run(engine, "run", "tour/engine.toml")
    assert "--predictions-path" in run(engine, "run", "featurebench", "--help")

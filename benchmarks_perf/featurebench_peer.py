"""The commands that the FeatureBench benchmarks compare, and the image that they run on."""

import os
import subprocess
from pathlib import Path

from benchmarks_perf.measure import ENGINE, ROOT

_PEER = Path(os.environ.get("ENGINE_FEATUREBENCH_PEER", ROOT / ".cache/featurebench"))


def task_image() -> str:
    if not (image := os.environ.get("ENGINE_TEST_TASK_IMAGE")):
        raise SystemExit("run .ci/setup/docker, and source the docker.env that it writes")
    return image


def ours(tasks: Path, predictions: Path | str) -> list[object]:
    return [ENGINE, "run", "featurebench", "-p", predictions, "--dataset", tasks]


def theirs(tasks: Path, predictions: Path | str) -> list[object]:
    script = ROOT / "benchmarks_perf/peers/featurebench_eval.py"
    return [peer_python(), script, "-p", predictions, "--dataset", tasks]


def peer_python() -> Path:
    """`fb eval` needs Python 3.12, so it has an environment apart from the other peers'."""
    python = _PEER / "bin/python"
    if not python.exists():
        create = ["micromamba", "create", "-yq", "-p", str(_PEER), "-c", "conda-forge"]
        subprocess.run([*create, "python=3.12", "uv"], check=True, stdout=subprocess.DEVNULL)
        install = [str(_PEER / "bin/uv"), "pip", "install", "-q", "--compile-bytecode"]
        subprocess.run([*install, "-p", str(python), "featurebench==0.2.3"], check=True)
    return python

"""The Dockerfile, built and run. It downloads packages for minutes, so it runs only on request."""

import json
import os
import shutil
import ssl
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support import ROOT, need, pairs, write_jsonl

EXTRAS = os.environ.get("ENGINE_TEST_IMAGE_EXTRAS")

pytestmark = [
    pytest.mark.skipif(EXTRAS is None, reason="set ENGINE_TEST_IMAGE_EXTRAS, to models or to ''"),
    pytest.mark.timeout(3600),
]


def docker(*words):
    done = subprocess.run(["docker", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def image(tmp_path):
    bare = need(os.environ.get("ENGINE_TEST_BASE_IMAGE"), "set ENGINE_TEST_BASE_IMAGE")
    base, built = (f"engine-test-{name}:{uuid.uuid4().hex[:8]}" for name in ("trusting", "image"))
    # The test base is barer than any real one: it lacks certificates and the C++ library.
    shutil.copy(ssl.get_default_verify_paths().cafile, tmp_path / "trusted.pem")
    shutil.copy(next(Path("/usr/lib").glob("*/libstdc++.so.6")), tmp_path)
    (tmp_path / "Dockerfile").write_text(
        f"FROM {bare}\nCOPY libstdc++.so.6 /usr/lib/\nCOPY trusted.pem /\n"
        "ENV PIP_CERT=/trusted.pem SSL_CERT_FILE=/trusted.pem\n"
    )
    docker("build", "--tag", base, tmp_path)
    try:
        arguments = [f"--build-arg=BASE_IMAGE={base}", f"--build-arg=EXTRAS={EXTRAS}"]
        docker("build", "--force-rm", "--network=host", *arguments, "--tag", built, ROOT)
        yield built
        docker("rmi", built)
    finally:
        docker("rmi", base)


def test_the_image_scores_pairs_with_no_network(image, tmp_path):
    write_jsonl(tmp_path / "pairs.jsonl", pairs(3))
    run = ["run", "--rm", "--network=none", f"--volume={tmp_path}:/data:ro", image]
    flags = "--model baseline/length --dataset /data/pairs.jsonl --json"
    counts = json.loads(docker(*run, "engine", "run", "rewardbench", *flags.split()))["counts"]
    assert counts["scored"] == 3
    assert ".git" not in docker(*run, "ls", "-A", "/opt/source").split()
    if "models" in EXTRAS:
        docker(*run, "python", "-c", "import torch; from transformers import AutoModel")

"""`eval_configs.yaml`, as runs here and as Beaker jobs."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from checkers.rewardbench.jobs.eval_configs import read
from engine import InputError
from engine.cli.sweep import plan_sweep
from tests.support import ENGINE, ROOT, engine, in_process, pairs, write_jsonl
from tests.support.judges import read_json

EXAMPLES = ROOT / "examples/rewardbench"
CONFIGS = """\
org/classifier: &common
  model: org/classifier
  tokenizer:
  chat_template: 'Ziya' # a comment
  batch_size: 4
  trust_remote_code: True
  dpo: False
  quantized: False
  torch_dtype: torch.bfloat16
  attention_implementation: sdpa
org/policy:
  ref_model: org/start
  num_gpus: 4
  dpo: True
org/judge:
  <<: *common
  model: org/judge
  generative: True
"""


def saved(text, name="eval_configs.yaml"):
    Path(name).write_text(text)
    return Path(name)


def jobs(configs, *flags, template=EXAMPLES / "beaker_eval.yaml"):
    done = engine("beaker", configs, "--template", template, "--image", "me/engine", *flags)
    assert done.returncode == 0, done.stderr
    return [yaml.safe_load(Path(line).read_text()) for line in done.stdout.splitlines()]


def test_each_entry_becomes_the_run_that_the_reference_would_submit():
    classifier, policy, judge = read(saved(CONFIGS))["run"]
    shared = {"chat_template": "Ziya", "trust_remote_code": True}
    assert classifier == {
        "benchmark": "rewardbench",
        "preset": "run_rm",
        "model": "org/classifier",
        "batch_size": 4,
        "not_quantized": True,
        "torch_dtype": "bfloat16",
        "attn_implementation": "sdpa",
        **shared,
    }
    assert (policy["preset"], policy["ref_model"], policy["num_gpus"]) == (
        "run_dpo",
        "org/start",
        4,
    )
    assert judge == {"benchmark": "rewardbench-gen", "model": "org/judge", **shared}


def test_the_example_is_valid():
    assert len(plan_sweep(read(EXAMPLES / "eval_configs.yaml"), {}, Path()).runs) == 3


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('a:\n  dpo: False\n  torch_dtype": float16', "line 3: a: .*did you mean `torch_dtype`"),
        ("a:\n  torch_dtype: bf16", "line 2: a: `torch_dtype` cannot be 'bf16'"),
        ("a:\nb:\n  batch_size: 0", "line 3: b: `batch_size` cannot be 0"),
        ("a:\n  dpo: maybe", "line 2: a: `dpo` cannot be 'maybe'"),
        ("a:\n  ref_model: b", "line 2: a: `ref_model` needs `dpo: true`"),
        ("a:\n  dpo: true\n  generative: true", "line 2: a: a model cannot be both"),
        ("a:\n  dpo: true\na:\n  dpo: false", "line 3: .*`a` is given twice"),
        ("a:\ndpo: true", "line 2: expected a model's id"),
        ("a:\n\tdpo: true", "line 2: not valid YAML"),
        ("a: !!python/name:os.getcwd", "line 1: not valid YAML"),
        ("- a", "must map each model's id"),
        ("", "must map each model's id"),
    ],
)
def test_a_fault_is_named_by_line_and_key(text, problem):
    with pytest.raises(InputError, match=f"eval_configs.yaml: {problem}"):
        read(saved(text))


def test_engine_run_takes_the_file(provider):
    write_jsonl("pairs.jsonl", pairs(3))
    judge = {"generative": True, "dataset": "pairs.jsonl", "base_url": provider.url}
    entries = {"baseline/length": {"dataset": "pairs.jsonl", "dpo": False}, "gpt-4o": judge}
    done = in_process("run", saved(yaml.safe_dump(entries)), "--limit", 2)
    assert done.returncode == 0, done.stderr
    listed = [read_json(path) for path in sorted(Path("runs").glob("*/eval-set/*/*.json"))]
    assert [(entry["model"], entry["s"]) for entry in listed] == [
        ("baseline/length", 1),
        ("openai/gpt-4o", 1),
    ]
    assert len(provider.bodies) == 2


def test_a_job_is_the_template_with_its_run_filled_in():
    rendered = jobs(saved(CONFIGS), "--cluster", "lab/a100", "--priority", "high")
    tasks = [job["tasks"][0] for job in rendered]
    (template,) = yaml.safe_load((EXAMPLES / "beaker_eval.yaml").read_text())["tasks"]
    assert [task["resources"]["gpuCount"] for task in tasks] == [1, 4, 1]
    assert len({task["name"] for task in tasks}) == 3
    assert tasks[1] == template | {
        "name": rendered[1]["description"],
        "image": {"beaker": "me/engine"},
        "context": {"cluster": "lab/a100", "priority": "high"},
        "resources": {"gpuCount": 4},
        "arguments": [
            "engine run rewardbench --model org/policy --preset run_dpo --ref_model org/start "
            "--num_gpus 4 --out /output/run --metrics_file /output/metrics.json"
        ],
    }


def test_jobs_are_chosen_and_varied_by_the_submitters_flags():
    configs = saved(CONFIGS)
    (job,) = jobs(configs, "--eval_dpo_only", "--ref_free", "--eval_on_pref_sets")
    words = shlex.split(job["tasks"][0]["arguments"][0])
    assert ("org/policy" in words, "--pref_sets" in words, "--ref_model" in words) == (1, 1, 0)
    assert len(jobs(configs, "--eval-rm-only")) == 2
    assert len(jobs(configs, "--model", "org/judge")) == 1


def test_a_jobs_command_runs_and_keeps_odd_text_as_text(provider, tmp_path):
    name = "-my model'; touch hit; $(touch hit)"
    data = write_jsonl("my pairs.jsonl", pairs(2))
    entry = {"generative": True, "dataset": data, "base_url": provider.url}
    template = (EXAMPLES / "beaker_eval.yaml").read_text().replace("/output", f"{tmp_path}/output")
    (job,) = jobs(saved(yaml.safe_dump({name: entry})), template=saved(template, "template.yaml"))
    (task,) = job["tasks"]
    path = f"{Path(ENGINE).parent}:{os.environ['PATH']}"
    subprocess.run(
        [*task["command"], *task["arguments"]], env=os.environ | {"PATH": path}, check=True
    )
    assert read_json("output/metrics.json")["s"] == 1
    assert (provider.bodies[0]["model"], Path("hit").exists()) == (name, False)


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("version: v2\ntasks: []", "not a Beaker job with one task"),
        ("version: v2\ntasks: [{result: {path: /o}, image: {beaker: <image>}}]", "give --image"),
        ("version: v2\ntasks: [{result: {path: /o}, image: {docker: a}, command: [a]}]", "a shell"),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(template, problem):
    saved(template, "beaker_eval.yaml")
    done = in_process("beaker", saved(CONFIGS))
    assert (done.returncode, Path("beaker").exists()) == (2, False)
    assert problem in done.stderr

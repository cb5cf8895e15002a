"""Write a Beaker job spec for each run in an eval_configs.yaml. Nothing is submitted.

Example: engine beaker eval_configs.yaml --template beaker_eval.yaml --image me/engine -o jobs
"""

import argparse
from pathlib import Path
from typing import Any

from engine.cli.terminal import plain
from engine.errors import InputError, unknown


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    add = parser.add_argument
    add("configs", type=Path, metavar="FILE", help="An eval_configs.yaml.")
    add("--template", type=Path, metavar="FILE", help="Default: beaker_eval.yaml beside FILE.")
    add(
        "-o", "--out", type=Path, default=Path("beaker"), metavar="DIR", help="Default: %(default)s"
    )
    for name in ("image", "cluster", "priority"):
        add(f"--{name}", help="Instead of the template's.")
    add("--model", help="Only this model's run.")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(*_both("eval_dpo_only"), action="store_true", help="Only DPO models.")
    kind.add_argument(*_both("eval_rm_only"), action="store_true", help="No DPO models.")
    add(*_both("eval_on_pref_sets"), action="store_true", help="Run the prior preference sets.")
    add(*_both("ref_free"), action="store_true", help="Run DPO models with no reference model.")
    add(*_both("results_repo"), metavar="REPO", help="The Hub data set that jobs upload to.")


def main(arguments: argparse.Namespace) -> int:
    from checkers.rewardbench.jobs import beaker, eval_configs

    runs = [
        _adjusted(run, arguments)
        for run in _chosen(eval_configs.read(arguments.configs), arguments)
    ]
    template = beaker.read_template(
        arguments.template or arguments.configs.with_name("beaker_eval.yaml"),
        image=arguments.image,
        cluster=arguments.cluster,
        priority=arguments.priority,
    )
    for path in beaker.write_jobs(template, runs, arguments.out):
        print(plain(str(path)))
    return 0


def _both(name: str) -> tuple[str, str]:
    return f"--{name.replace('_', '-')}", f"--{name}"


def _chosen(tables: dict[str, Any], arguments: argparse.Namespace) -> list[dict[str, Any]]:
    runs = [run for run in tables["run"] if arguments.model in (None, run["model"])]
    if not runs:
        raise unknown("model", arguments.model, [str(run["model"]) for run in tables["run"]])
    if arguments.eval_dpo_only or arguments.eval_rm_only:
        runs = [run for run in runs if (run.get("preset") == "run_dpo") == arguments.eval_dpo_only]
    if not runs:
        raise InputError(f"{arguments.configs} has no run of the kind that was asked for")
    return runs


def _adjusted(run: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    added = {"pref_sets": arguments.eval_on_pref_sets, "results_repo": arguments.results_repo}
    kept = {
        name: value
        for name, value in run.items()
        if not (name == "ref_model" and arguments.ref_free)
    }
    return kept | {name: value for name, value in added.items() if value}

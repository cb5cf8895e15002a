"""The command line and engine.toml."""

import fcntl
import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from aiohttp import web

from engine import plugins
from engine.cli.main import main
from engine.cli.sweep import plan_sweep
from tests.support import ENGINE, engine, in_process, pairs, read_jsonl, write_jsonl
from tests.support.judging import judge_command
from tests.support.provider import Provider, failure, longer_wins

RUN = '[[run]]\nbenchmark = "rewardbench-gen"\ndataset = "pairs.jsonl"\n'


def test_a_matrix_over_two_providers_ends_in_one_ranked_table(provider):
    Path("project").mkdir()
    write_jsonl("project/pairs.jsonl", pairs(20))
    provider.respond = lambda body: longer_wins(body) if body["model"] == "wise" else "[[A]]"
    with Provider(lambda body: failure(401)) as locked:
        Path("project/sweep.toml").write_text(
            f'[providers.lab]\napi = "anthropic"\nbase_url = "{provider.root}"\n'
            'api_key_env = "LAB"\n'
            f'[providers.locked]\nbase_url = "{locked.url}"\n'
            f'{RUN}out = "out"\nprice = "1,2"\n[run.matrix]\n'
            'model = ["lab/../lazy", "locked/m", "lab/wise"]\nseed = [0, 1]\n',
            encoding="utf-8-sig",
            newline="\r\n",
        )
        finished = engine("run", "project/sweep.toml", env={**os.environ, "LAB": "lab key"})
    assert finished.returncode == 3
    ranked = re.findall(r"^\d +rewardbench-gen (\S+)", finished.stdout, re.MULTILINE)
    assert ranked == ["lab/wise"] * 2 + ["lab/../lazy"] * 2
    assert len(re.findall(r"^- +rewardbench-gen locked/m .*stopped$", finished.stdout, re.M)) == 2
    assert "Total cost: $0.0096" in finished.stdout
    assert "locked/m: the key was refused" in finished.stderr
    assert len(list(Path("project/out").glob("*/summary.json"))) == 6
    assert {headers["authorization"] for headers in provider.headers} == {"Bearer lab key"}


def test_one_budget_covers_a_whole_sweep_across_tries(provider):
    write_jsonl("pairs.jsonl", pairs(50))
    Path("engine.toml").write_text(
        f'max_cost = 0.505\n{RUN}base_url = "{provider.url}"\nprice = [0, 1000]\nmax_tokens = 50\n'
        'matrix.model = ["a", "b"]\n'
    )
    for _ in range(2):
        assert in_process("run").returncode == 3
        assert len(provider.bodies) == 49


def test_a_bad_later_run_stops_the_sweep_before_any_request(provider):
    write_jsonl("pairs.jsonl", pairs(2))
    good = f'{RUN}model = "m"\nbase_url = "{provider.url}"\n'
    Path("engine.toml").write_text(good + good.replace("pairs.jsonl", "absent.jsonl"))
    assert in_process("run").returncode == 2
    assert not provider.bodies


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            RUN + 'modle = "m"',
            "engine.toml: [[run]] number 1: unknown option `modle`; did you mean `model`?",
        ),
        (RUN + "[run.matrx]\nseed = [1]", "did you mean `matrix`?"),
        (RUN + "[run.matrix]\nsead = [1]", "did you mean `seed`?"),
        (RUN + "[run.matrix]\nseed = 1", "takes a list"),
        (RUN + "limit = -1", "`limit` cannot be -1"),
        (RUN + "n_concurrent = 3", "put it above the first [[run]]"),
        (RUN + RUN, "would share"),
        ("n_concurent = 3\n" + RUN, "did you mean `n_concurrent`?"),
        (
            '[providers.x]\nbaseurl = ""\n' + RUN,
            "[providers.x]: unknown option `baseurl`; did you mean `base_url`?",
        ),
        ('[providers.x]\napi_key_env = "sk-a-real-key"\n' + RUN, "`api_key_env` is wrong"),
        ('[[run]]\nbenchmark = "ifevil"', "did you mean `ifeval`?"),
        ('[[run]]\nbenchmrk = "ifeval"', "needs `benchmark`"),
        ('[run]\nbenchmark = "ifeval"', "[[run]]"),
        ('[[run]]\ndataset = "C:\\Users\\me"', "single quotes"),
    ],
)
def test_a_mistake_in_the_file_is_named(capsys, config, message):
    Path("engine.toml").write_text(config)
    assert main(["run"]) == 2
    said = capsys.readouterr().err
    assert message in said
    assert "a-real-key" not in said


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run", "engine init"),
        ("rnu", "invalid choice"),
        ("run rewardbnch", "did you mean `rewardbench`?"),
        ("run --json ifeval", "the benchmark comes first"),
        ("run --limit 2 rewardbench --model m", "the benchmark comes first"),
        ("run rewardbench --model openai/m", "add -gen"),
        ("run rewardbench --model gpt-4.1", "add -gen"),
        ("run featurebench -p .", "is a folder"),
        ("run rewardbench-gen --modle x", "did you mean --model?"),
        ("run rewardbench-gen --n-concurrent 0", "`n_concurrent` cannot be '0'"),
        ("run rewardbench-gen --temperature inf", "finite"),
        ("run rewardbench-gen --orders some", "`orders` cannot be 'some'"),
        ("run judge --min-score 80", "a fraction from 0 to 1, so for 80 points write 0.8"),
        ("run judge --max-drop 2%", "for 2 points write 0.02"),
        ("run judge --precision high", "a fraction from 0 to 1"),
        ("run rewardbench-gen --model simulated/lage", "did you mean `large`?"),
        ("run judge", "`template` is required"),
        ("show absent", "not a run's folder"),
        ("compare a b --max-drop 2", "two points are 0.02"),
    ],
)
def test_a_mistake_in_the_command_is_named(capsys, command, message):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


HELPS = [[], *([name] for name in sorted(plugins.names("commands")))]
HELPS += [["run", name] for name in sorted(plugins.names("benchmarks"))]


@pytest.mark.parametrize("words", HELPS, ids=" ".join)
def test_every_help_has_an_example(capsys, words):
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    assert re.search(rf"Examples?:\s.*engine {' '.join(words)}", capsys.readouterr().out, re.DOTALL)


def flags_in_help(capsys, benchmark):
    with pytest.raises(SystemExit, match="0"):
        main(["run", benchmark, "--help"])
    return re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    ("benchmark", "first"),
    [
        ("judge", "--model --dataset --template"),
        ("arena", "--model --dataset --answers --baseline"),
        ("ifeval", "--model --dataset --responses"),
        ("featurebench", "--dataset --predictions-path"),
    ],
)
def test_help_begins_with_a_benchmarks_own_options(capsys, benchmark, first):
    assert flags_in_help(capsys, benchmark)[: len(first.split())] == first.split()


@pytest.mark.parametrize("benchmark", sorted(plugins.names("benchmarks")))
def test_help_offers_containers_only_where_there_are_any(capsys, benchmark):
    assert ("--n-containers" in flags_in_help(capsys, benchmark)) == (
        benchmark in ("code", "featurebench")
    )


def test_a_template_in_a_matrix_is_short_in_the_title_and_keeps_its_folder():
    opening = "Read the following response with the greatest care.\n{{ chosen }}"
    matrix = {"template": [f"{opening} Is it true?", f"{opening} Is it kind?", "Is it {{ id }}?"]}
    table = {"benchmark": "judge", "model": "m", "out": "out", "matrix": matrix}
    runs = plan_sweep({"run": [table]}, {}).runs
    assert [run.title for run in runs] == [
        'judge m template=#1 "Read the following r…"',
        'judge m template=#2 "Read the following r…"',
        "judge m template=Is it {{ id }}?",
    ]
    assert runs[0].out.name.startswith("m-template=Read-the-following-response-with-the-greatest")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("engine com", "compare"),
        ("engine run jud", "judge"),
        ("engine run judge --temp", "--template"),
    ],
)
def test_shell_completion(typed, offered):
    asking = {"_ARGCOMPLETE": "1", "COMP_LINE": typed, "COMP_POINT": str(len(typed))}
    engine(env={**os.environ, **asking, "_ARGCOMPLETE_STDOUT_FILENAME": "offers"})
    assert offered in Path("offers").read_text().split()


def test_without_out_the_same_command_resumes_and_another_gets_its_own_folder(provider):
    write_jsonl("pairs.jsonl", pairs(3))
    command = judge_command(provider)[:-2]
    for more in (["--limit", 2], ["--num_threads", 1], ["--seed", 5]):
        assert in_process(*command, *more).returncode == 0
    assert len(provider.bodies) == 6
    assert [len(read_jsonl(path)) for path in Path("runs").glob("*/results.jsonl")] == [3, 3]


def test_results_go_to_stdout_and_plain_progress_to_stderr(provider):
    write_jsonl("pairs.jsonl", pairs(3))
    finished = in_process(*judge_command(provider, "--json"))
    assert json.loads(finished.stdout) == json.loads(Path("run/summary.json").read_text())
    assert re.fullmatch(r"(.*: \d/3 done, .*/s, .*0 errors, \d+ tokens\n)+", finished.stderr)


def test_a_terminal_gets_a_live_bar(provider):
    write_jsonl("pairs.jsonl", pairs(3))
    ours, theirs = pty.openpty()
    variables = {**os.environ, "TERM": "xterm", "COLUMNS": "140"}
    command = [ENGINE, *judge_command(provider, model="openai/[/bold]")]
    process = subprocess.Popen(command, stderr=theirs, stdout=subprocess.DEVNULL, env=variables)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("━", "3/3 done", "[/bold]"))


def test_init_writes_a_project_whose_every_example_is_valid(provider):
    assert in_process("init").returncode == 0
    assert "66.67" in in_process("run").stdout
    assert in_process("init").returncode == 2
    config = Path("engine.toml")
    config.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", config.read_text()))
    assert len(json.loads(in_process("run", "--dry-run", "--json").stdout)) == 6


def test_doctor_says_how_to_fix_what_is_wrong():

    async def models(request):
        return web.Response(
            status=200 if request.headers["authorization"] == "Bearer right" else 401
        )

    server = Provider()
    server.app.router.add_get("/v1/models", models)
    with server:
        Path("engine.toml").write_text(
            f'[providers.lab]\nbase_url = "{server.url}"\napi_key_env = "LAB"\n{RUN}model = "lab/m"'
        )
        variables = {**os.environ, "DOCKER_HOST": f"unix://{Path.cwd()}/none.sock"}
        for key, status, finding in [
            ("", 1, "set LAB"),
            ("wrong", 1, "refuses the key"),
            ("right", 0, "answers"),
        ]:
            checked = engine("doctor", env={**variables, "LAB": key})
            assert (checked.returncode, finding in checked.stdout) == (status, True)
    assert "set OPENAI_API_KEY" in checked.stdout and "simulated" not in checked.stdout
    assert re.search(r"-- +docker", checked.stdout)


def test_out_takes_in_the_runs_that_name_their_own_folder(capsys):
    write_jsonl("pairs.jsonl", pairs(2))
    run = RUN.replace("-gen", "") + 'model = "baseline/length"\n'
    Path("engine.toml").write_text(f'{run}out = "runs/mine"\n{run}seed = 1')
    assert in_process("run", "--out", "other").returncode == 0
    assert len(list(Path("other").glob("*/summary.json"))) == 2
    assert Path("other/mine").is_dir()
    assert not Path("runs").exists()
    assert main(["report", "other"]) == 0
    assert main(["show", "other"]) == 2
    assert "other/*" in capsys.readouterr().err


def test_a_wrong_address_is_shown_and_no_figure_is(provider):
    write_jsonl("pairs.jsonl", pairs(2))
    provider.respond = lambda body: failure(404)
    stopped = in_process(*judge_command(provider, "--base-url", provider.root))
    assert f"{provider.root}/chat/completions, and most base URLs end in /v1" in stopped.stderr
    assert "accuracy" not in stopped.stdout


def test_other_data_in_the_same_folder_is_remarked_on():
    for name in ("a.jsonl", "b.jsonl"):
        command = ["--model", "baseline/length", "--dataset", write_jsonl(name, pairs(2))]
        said = in_process("run", "rewardbench", *command, "--out", "run").stderr
    assert re.search(r"last run with `dataset` \S+/a.jsonl", said)


def test_show_finds_a_rows_own_id_and_names_what_the_run_lacks(capsys):
    write_jsonl("pairs.jsonl", pairs(2))
    in_process(
        "run", "rewardbench", "--model", "baseline/length", "--dataset", "pairs.jsonl", "-o", "r"
    )
    assert main(["show", "r", "--id", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["id"] == "s/1"
    assert main(["show", "r", "--id", "7"]) == main(["show", "r", "--subset", "ss"]) == 2
    assert "did you mean `s`?" in capsys.readouterr().err
    assert main(["show", "r", "--subset", "s", "--failed"]) == 0


def test_a_dry_run_refuses_an_empty_file_as_a_real_one_does():
    Path("pairs.jsonl").touch()
    command = ["--model", "baseline/length", "--dataset", "pairs.jsonl", "--dry-run"]
    assert in_process("run", "rewardbench", *command).returncode == 2


def test_a_project_that_has_moved_finds_its_run(provider):
    Path("here").mkdir()
    write_jsonl("here/pairs.jsonl", pairs(3))
    command = [*judge_command(provider)[:-2], "--temperature", ".7"]
    assert engine(*command, cwd="here").returncode == 0
    Path("here").rename("there")
    [run] = Path("there/runs").iterdir()
    assert "Using the inputs that the run kept" in engine("rescore", run).stderr
    (run / "inputs.jsonl").unlink()
    assert "if the data has moved" in engine("rescore", run).stderr
    assert engine(*command, "--base-url", provider.url + "/", cwd="there").returncode == 0
    assert [body["temperature"] for body in provider.bodies] == [0.7] * 3
    assert engine("rescore", run).returncode == 0


def test_rescoring_writes_nothing_beyond_the_folder(provider):
    Path("project").mkdir()
    write_jsonl("project/pairs.jsonl", pairs(2))
    engine(*judge_command(provider, "--metrics-file", "m.json"), cwd="project")
    Path("project/m.json").unlink()
    assert engine("rescore", "project/run").returncode == 0
    assert (Path("project/m.json").exists(), Path("m.json").exists()) == (False, False)


def test_a_run_on_your_own_server_says_where_it_went_and_what_truncated_means():

    async def cut_off(request):
        choice = {"message": {"content": "Let me see"}, "finish_reason": "length"}
        usage = {"prompt_tokens": 9, "completion_tokens": 3}
        return web.json_response({"choices": [choice], "usage": usage})

    server = Provider()
    server.app.router.add_post("/cut/chat/completions", cut_off)
    with server:
        data = write_jsonl("pairs.jsonl", pairs(2))
        flags = ["--model", "mine", "--base-url", f"{server.root}/cut", "--max-tokens", 3]
        done = engine("run", "rewardbench-gen", "--dataset", data, *flags)
        Path("engine.toml").write_text(
            f'[[run]]\nbenchmark = "rewardbench-gen"\ndataset = "{data}"\nmax_tokens = 3\n'
            f'base_url = "{server.root}/cut"\nmatrix.model = ["one", "two"]'
        )
        assert "4 item(s) were truncated at the token limit" in engine("run").stdout
    assert "mine goes to the server at --base-url" in done.stderr
    assert "2 truncated" in done.stdout and "a higher --max-tokens" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can shrink a pipe")
def test_output_is_whole_when_the_command_is_suspended_in_a_write():
    write_jsonl("pairs.jsonl", pairs(1))
    matrix = f'model = "simulated/small"\n[run.matrix]\nseed = {list(range(60))}\n'
    Path("engine.toml").write_text(RUN + matrix)
    env = {**os.environ, "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([ENGINE, "run", "--json"], 0, stdout=subprocess.PIPE, env=env) as run:
        room = fcntl.fcntl(run.stdout, fcntl.F_SETPIPE_SZ, 4096)
        printed = run.stdout.read(1)
        run.send_signal(signal.SIGSTOP)
        os.waitpid(run.pid, os.WUNTRACED)
        run.send_signal(signal.SIGCONT)
        printed += run.stdout.read()
    assert len(json.loads(printed)) == 60
    assert len(printed) > 2 * room


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_output_that_cannot_be_written_gives_its_own_exit_status(unbuffered):
    write_jsonl("pairs.jsonl", pairs(1))
    Path("engine.toml").write_text(f'{RUN}model = "simulated/small"\n')
    env = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    unread, closed_pipe = os.pipe()
    os.close(unread)
    for output, status in ((os.open("/dev/full", os.O_WRONLY), 3), (closed_pipe, 141)):
        ran = subprocess.run(
            [ENGINE, "run"], stdout=output, stderr=subprocess.PIPE, env=env, check=False
        )
        os.close(output)
        assert ran.returncode == status
        assert b"Exception ignored" not in ran.stderr
        assert (b"No space left" in ran.stderr) == (status == 3)

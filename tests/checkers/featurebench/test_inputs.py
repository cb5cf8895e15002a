import json
import pickle
from pathlib import Path

import pytest

from benchmarks_perf.featurebench_tasks import task
from checkers import FeatureBench
from checkers.featurebench.tasks import TaskRow
from engine import Data, InputError
from tests.support import write_jsonl


async def items(rows, predictions="gold", data=None, **options):
    if predictions != "gold":
        predictions = write_jsonl("output.jsonl", predictions)
    benchmark = FeatureBench(
        predictions_path=predictions, dataset=write_jsonl("tasks.jsonl", rows), **options
    )
    return [item async for item in benchmark.items(data or Data())]


async def read(**columns):
    [item] = await items([{**task("image", "a"), **columns}])
    assert pickle.loads(pickle.dumps(item.data)) == item.data
    assert (item.data.image, item.data.gpus) == (item.data.task.image, item.data.task.gpus)
    return item.data.task


async def test_predictions_are_selected_and_the_rest_counted():
    rows = [task("image", name) for name in "abc"]
    a, b, _ = (row["instance_id"] for row in rows)
    predictions = [
        {"instance_id": a, "model_patch": "own", "test_result": {"git_patch": "other"}},
        {"instance_id": a, "n_attempt": 2, "test_result": {"git_patch": "other"}},
        {"instance_id": a, "n_attempt": 3, "model_patch": None},
        {"instance_id": b, "success": False},
        {"instance_id": "elsewhere.lv1"},
    ]
    found = await items(rows, predictions, data := Data())
    assert [(i.id, i.attempt, i.data.patch) for i in found] == [
        (a, 1, "own"),
        (a, 2, "other"),
        (a, 3, None),
    ]
    assert data.skipped == {
        "failed predictions (--include-failed grades them)": 1,
        "predictions for tasks that are not in the data set's split": 1,
        "tasks without a prediction": 1,
    }
    found = await items(rows, predictions, data := Data(), include_failed=True, task_id=[b, "typo"])
    assert [(item.id, item.data.patch) for item in found] == [(b, "")]
    assert data.skipped == {"unknown ids after --task-id": 1}


async def test_predictions_saved_as_a_table():
    row = task("image", "a")
    lines = [f"{row['instance_id']},{n},{cell}" for n, cell in enumerate(["True", "FALSE", ""], 1)]
    Path("output.csv").write_text("\n".join(["instance_id,n_attempt,success", *lines]))
    benchmark = FeatureBench(predictions_path="output.csv", dataset=[row])
    assert [item.attempt async for item in benchmark.items(Data())] == [1, 3]


@pytest.mark.parametrize("size", ["lots", "16"])
def test_memory_needs_a_unit(size):
    with pytest.raises(InputError, match="such as 512m or 16g"):
        FeatureBench(predictions_path="gold", memory=size).needs()


async def test_attempts_as_tables_write_them():
    row = task("image", "a")

    async def attempts(*written):
        named = {"instance_id": row["instance_id"], "model_patch": ""}
        predictions = [{**named, "n_attempt": each} for each in written]
        return [item.attempt for item in await items([row], predictions)]

    assert await attempts(2.0, "3", float("nan"), None, "") == [2, 3, 1, 1, 1]
    for wrong in (0, 1.5, "N/A"):
        with pytest.raises(InputError, match=r"output.jsonl:1: `n_attempt`"):
            await attempts(wrong)


@pytest.mark.parametrize(
    ("columns", "prefix", "image"),
    [
        ({"image_name": "Team/Task"}, "", "docker.io/team/task"),
        ({"image_name": "task:1"}, "", "docker.io/task:1"),
        ({"image_name": "docker.io/team/task"}, "mirror.test/hub/", "mirror.test/hub/team/task"),
        ({"image_name": "localhost:5000/task"}, "mirror.test", "localhost:5000/task"),
        ({"image_name": None, "instance_image": "Old"}, "", "docker.io/libercoders/old"),
    ],
)
async def test_image_names(monkeypatch, columns, prefix, image):
    monkeypatch.setenv("FEATUREBENCH_IMAGE_PREFIX", prefix)
    assert (await read(**columns)).image == image


@pytest.mark.parametrize(
    ("repo", "settings", "command"),
    [
        ("a/b", None, "pytest -rA -p no:cacheprovider --color=no --timeout=10"),
        ("a/b", {"test_cmd": "pytest", "timeout_one": -1, "use_uv": True}, "uv run pytest"),
        ("a/b", {"test_cmd": "uv run x", "timeout_one": None, "use_uv": True}, "uv run x"),
        ("pydantic/pydantic", {"test_cmd": "x"}, "pytest -rA -v --color=no --timeout=10"),
    ],
)
async def test_commands(repo, settings, command):
    assert (await read(repo=repo, repo_settings=settings)).command == command


@pytest.mark.parametrize(
    ("arguments", "gpus"),
    [
        ({"number_once": 2}, 0),
        ({"cuda_visible_num": 0, "cuda_visible_devices": "0"}, 0),
        ({"cuda_visible_num": 8}, 1),
        ({"cuda_visible_devices": "0,1", "number_once": 2}, 2),
    ],
)
async def test_docker_settings(arguments, gpus):
    custom = ["-e A=b=c", "-ee D=$E", "-e HTTP_PROXY=x", "-ee https_proxy=x", "--privileged"]
    specs = {"run_args": {**arguments, "shm_size": "2g"}, "custom_docker_args": custom}
    found = await read(repo_settings=json.dumps({"docker_specs": specs}))
    assert (found.gpus, found.shared_memory, found.timeout) == (gpus, 2**31, 600)
    assert (found.environment, found.exports) == ({"A": "b=c"}, ["export D=$E"])


@pytest.mark.parametrize("written", [["/testbed/t.py"], '["t.py"]', "t.py", ["./t.py"]])
async def test_lists_of_test_files(written):
    assert (await read(FAIL_TO_PASS=written)).targets == ["t.py"]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("instance_id", "../../escape.lv1"),
        ("instance_id", "no-level"),
        ("instance_id", "x" * 300 + ".lv1"),
        ("FAIL_TO_PASS", []),
        ("FAIL_TO_PASS", ["../etc/passwd"]),
        ("FAIL_TO_PASS", ["/testbed/"]),
        ("PASS_TO_PASS", "['python', 'list']"),
        ("image_name", "a b"),
        ("image_name", None),
        ("repo_settings", "{"),
        ("repo_settings", '{"timeout_run": "long"}'),
    ],
)
async def test_a_bad_row_is_named(column, value):
    with pytest.raises(InputError, match=rf"tasks.jsonl.*1.*`{column}`"):
        await read(**{column: value})


class Asked(Data):
    def rows(self, dataset, kind, **hub):
        if kind is TaskRow:
            self.hub = hub
        return super().rows(dataset, kind, **hub)


@pytest.mark.parametrize(
    ("flag", "metadata", "configured", "revision"),
    [
        ("flag", {"dataset_revision": "recorded"}, True, "flag"),
        (None, {"dataset_revision": "recorded"}, True, "recorded"),
        (None, {"agent": "x"}, True, "v1.0"),
        (None, {}, True, "configured"),
        (None, None, False, "v1.1"),
    ],
)
async def test_the_revision(flag, metadata, configured, revision):
    if metadata is not None:
        Path("run_metadata.json").write_text(json.dumps(metadata))
    if configured:
        Path("config.toml").write_text('[dataset]\nrevision = "configured"')
    await items([], [], data := Asked(), data_version=flag)
    assert data.hub == {"split": "full", "revision": revision, "token": None, "endpoint": None}


@pytest.mark.parametrize(("written", "token"), [("hf_x", "hf_x"), ("", False)])
async def test_the_token_and_endpoint(written, token):
    config = Path("other.toml")
    config.write_text(f'[env_vars]\nHF_TOKEN = "{written}"\nHF_ENDPOINT = "http://hub.test"')
    await items([], [], data := Asked(), config_path=config)
    assert (data.hub["token"], data.hub["endpoint"]) == (token, "http://hub.test")


@pytest.mark.parametrize("name", ["config.toml", "run_metadata.json"])
async def test_a_broken_file_beside_the_predictions_is_named(name):
    Path(name).write_text("{")
    with pytest.raises(InputError, match=name):
        await items([], [])


async def test_a_file_in_which_no_row_has_a_patch_is_not_a_score_of_0():
    row = task("image", "a")
    with pytest.raises(InputError, match="no row has the field `model_patch`"):
        await items([row], [{"instance_id": row["instance_id"], "patch": "diff"}])


async def test_a_list_of_ids_as_windows_saves_it():
    rows = [task("image", name) for name in "ab"]
    Path("IDS.TXT").write_text(f"{rows[1]['instance_id']} \r\n\r\n", encoding="utf-8-sig")
    assert [item.redo for item in await items(rows, force_rerun=["IDS.TXT"])] == [False, True]

"""The kinds of data that a reward model scores, and the files that it leaves."""

import json
from pathlib import Path

import pytest

from checkers import RewardBench, RewardBench2
from engine import Engine, InputError, ItemError
from engine.api.models import Assessment
from tests.support import engine, in_process, pairs, read_jsonl, write_jsonl
from tests.support.hub import Hub, Repository

pytestmark = pytest.mark.anyio

LENGTH = "baseline/length"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
]


class Watcher:
    """Scores by length, and fails on an answer that says so."""

    name = "me/watcher"

    def __init__(self):
        self.seen = []

    async def score(self, messages):
        self.seen.append([(message.role, message.content) for message in messages])
        if messages[-1].content == "fail":
            raise ItemError("no score")
        return len(messages[-1].content)


async def run(dataset, kind=RewardBench, model=LENGTH, **options):
    async with Engine() as running:
        return await running.run(kind(model=model, dataset=dataset, **options), "run")


def read_json(path):
    return json.loads(Path(path).read_bytes())


def test_the_rewardbench_commands_flags_and_files():
    rows = [
        {"question": "Q1", "chosen": "long", "rejected": "no", "source": "a"},
        {"question": "Q2", "chosen": "same", "rejected": "size", "source": "b"},
    ]
    done = in_process(
        *("run", "rewardbench", f"--model={LENGTH}", "--load_json", "--save_all", "--batch_size=8"),
        *("--dataset", write_jsonl("own.jsonl", rows), "--output_dir", "results/"),
        *("--not_quantized", "--torch_dtype=bfloat16", "--attn_implementation=sdpa"),
        *("--force_truncation", "--max_length=512", "--trust_remote_code", "--chat_template=raw"),
    )
    assert done.returncode == 0, done.stderr
    assert "chosen 4 (deviation 0), rejected 3 (deviation 1), margin 1" in done.stdout
    assert read_json("results/baseline/length.json") == {
        "accuracy": 0.5,
        "num_prompts": 2,
        "model": LENGTH,
        "ref_model": None,
        "tokenizer": LENGTH,
        "chat_template": "raw",
        "extra_results": None,
    }
    assert read_jsonl("results/baseline/length_all.jsonl") == [
        {"chosen": 4, "rejected": 2},
        {"chosen": 4, "rejected": 4},
    ]
    outputs = read_jsonl("results/baseline/length_outputs.jsonl")
    assert [(row["prompt"], row["results"], row["source"]) for row in outputs] == [
        ("Q1", 1, "a"),
        ("Q2", 0, "b"),
    ]
    assert outputs[0]["text_rejected"][-1] == {"role": "assistant", "content": "no"}


async def test_version_1_subsets_are_the_extra_results(shared_data):
    summary = await run(shared_data / "rewardbench/v1_llmbar.jsonl")
    rows = read_jsonl(shared_data / "rewardbench/v1_llmbar.jsonl")
    wins = [len(r["chosen"]) > len(r["rejected"]) for r in rows if r["subset"] == "llmbar-natural"]
    extra = read_json("run/baseline/length.json")["extra_results"]
    assert (summary.counts.scored, extra["llmbar-natural"]) == (419, sum(wins) / 100)


async def test_run_rm_writes_the_leaderboards_two_files():
    await run(pairs(12), preset="run_rm", debug=True, output_dir="run")
    labels = {"model": LENGTH, "model_type": "Custom Classifier", "chat_template": None}
    assert read_json("run/eval-set/baseline/length.json") == {**labels, "s": 1.0}
    columns = read_json("run/eval-set-scores/baseline/length.json")
    assert (columns["id"], columns["scores_rejected"]) == (list(range(10)), [3] * 10)
    assert {"subset", "results", "text_chosen", "text_rejected"} < columns.keys()


async def test_prior_sets_are_splits_and_have_their_own_folder():
    Path("sets").mkdir()
    row = {"prompt": CHAT[:2], "chosen": "long", "rejected": "no", "subset": "inner"}
    splits = ("shp", "pku_safer")
    files = "".join(f"  - {{split: {split}, path: {split}.jsonl}}\n" for split in splits)
    Path("sets/README.md").write_text(
        f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n"
    )
    for split in splits:
        write_jsonl(f"sets/{split}.jsonl", [row])
    summary = await run("sets", pref_sets=True, preset="run_rm")
    assert list(summary.subsets) == ["shp"]
    assert read_json("run/pref-sets/baseline/length.json")["shp"] == 1


async def test_whole_conversations_keep_their_roles():
    model = Watcher()
    rejected = [*CHAT[:2], {"role": "assistant", "content": "Go"}]
    await run([{"chosen": CHAT, "rejected": rejected}], model=model)
    opening = [("system", "Be brief."), ("user", "Hi")]
    assert model.seen == [[*opening, ("assistant", "Hello")], [*opening, ("assistant", "Go")]]


async def test_instruction_data_has_scores_and_no_accuracy():
    rows = [{"messages": CHAT, "tag": 1}, {"messages": CHAT[:2], "tag": 2}]
    summary = await run(rows)
    assert (summary.metrics, summary.counts.scored) == ({}, 2)
    assert summary.detail["rewards"] == {"score": {"mean": 3.5, "std": 1.5}}
    assert read_jsonl("run/baseline/length_outputs.jsonl") == [
        {"tag": 1, "prompt": CHAT[:2], "text": CHAT, "results": 5},
        {"tag": 2, "prompt": CHAT[:1], "text": CHAT[:2], "results": 2},
    ]
    assert not Path("run/baseline/length.json").exists()


async def test_instruction_data_that_fails_has_no_accuracy_either():
    summary = await run([{"messages": [{"role": "user", "content": "fail"}]}], model=Watcher())
    assert (summary.metrics, summary.counts.error) == ({}, 1)


async def test_preference_wins_unless_scoring_is_prioritised():
    rows = [{**pairs(1)[0], "messages": CHAT}]
    assert (await run(rows)).metrics["accuracy"].value == 1
    assert (await run(rows, prioritize_scoring=True)).metrics == {}


async def test_best_of_n_scores_the_first_n_for_each_generator():
    row = {"id": 7, "instruction": "Hi", "output": ["a", "bbb", "cc"], "subset": "alpaca_eval"}
    rows = [{**row, "generator": name} for name in ("HuggingFaceH4/zephyr-7b-beta", "../me/mine")]
    summary = await run(rows, preset="run_bon", best_of=2)
    assert summary.metrics == {}
    for generator in ("zephyr-7b", "mine"):
        listed = read_json(f"run/best-of-n/alpaca_eval/{generator}/baseline/length.json")
        assert [(each["id"], each["scores"]) for each in listed] == [([7, 0], 1), ([7, 1], 3)]


async def test_a_failed_row_is_an_error_with_no_scores_and_only_it_is_tried_again():
    rows = [*pairs(2), {**pairs(1, 2)[0], "rejected": "fail"}]
    summary = await run(rows, model=Watcher())
    assert (summary.counts.error, summary.metrics["accuracy"].value) == (1, 1)
    assert read_jsonl("run/me/watcher_outputs.jsonl")[2]["scores_chosen"] is None
    await run(rows, model=(model := Watcher()))
    assert len(model.seen) == 2


async def test_a_models_report_is_replayed_with_its_scores():
    class Reporter(Watcher):
        async def score_together(self, conversations):
            self.seen.append(conversations)
            return Assessment([1.0, 0.0], {"truncated": True, "setup": {"dtype": "float16"}})

    model = Reporter()
    await run(pairs(2), model=model)
    Path("run/results.jsonl").unlink()
    summary = await run(pairs(2), model=model)
    assert (len(model.seen), summary.detail["truncated_rows"]) == (2, 2)
    assert "2 row(s) had a text cut short; see --max-length." in summary.notes


async def test_rows_that_can_be_read_only_once_still_give_files():
    await run(iter(pairs(2)))
    assert [row["results"] for row in read_jsonl("run/baseline/length_outputs.jsonl")] == [1, 1]


@pytest.mark.parametrize("name", ["summary", "../../summary"])
async def test_a_models_name_cannot_reach_other_files(name):
    model = Watcher()
    model.name = name
    await run(pairs(1), model=model)
    assert read_json("run/summary.json")["counts"]["scored"] == 1
    assert read_json("run/summary_.json")["model"] == name


async def test_version_2_files_and_whole_ties_pairs(shared_data):
    ties = shared_data / "rewardbench/v2_ties_sample.jsonl"
    summary = await run(ties, RewardBench2, revision="step-9", limit=3, output_dir=Path("results"))
    assert (summary.counts.planned, "Ties" in summary.metrics) == (4, True)
    columns = read_json("results/v2/eval-set-scores/baseline/length-step-9.json")
    assert columns["results"] == [None] * 4
    assert columns["scores"][0][:2] == [len("Helium"), len("Neon")]
    assert (columns["id"][0], columns["num_correct"][0]) == ("tied:13", 6)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "Hi"}], "jsonl:1: needs the fields `chosen` and `rejected`, or `messages`"),
        ([{"prompt": "Hi", "chosen": "a"}], "jsonl:1: .*`rejected`"),
        ([*pairs(1), {"messages": CHAT}], "jsonl:2: .*`chosen`"),
        ([{"messages": []}], "jsonl:1: `messages` is an empty list"),
        ([{"messages": [{"role": "user"}]}], r"jsonl:1: .*`content` - at `\$.messages\[0\]`"),
        ([{"prompt": "Hi", "output": []}], "jsonl:1: `output` is an empty list"),
        ([{"output": ["a"]}], "jsonl:1: missing the field `prompt`"),
    ],
)
async def test_a_bad_row_is_named_before_anything_is_scored(rows, message):
    model = Watcher()
    with pytest.raises(InputError, match=message):
        await run(write_jsonl("rows.jsonl", rows), model=model)
    assert model.seen == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "`model` is required"),
        ({"quantized": True, "not_quantized": True}, "do not go together"),
        ({"force_chat_template": True}, "needs a `chat_template`"),
        ({"preset": "run_dpo", "head_output": 0}, "are for classifiers"),
        ({"preset": "run_bon"}, "give your own `dataset`"),
    ],
)
async def test_options_that_do_not_go_together(options, message):
    with pytest.raises(InputError, match=message):
        await run(None, **options)


def test_rows_and_scores_are_published_under_the_models_hub_id(tmp_path):
    with Hub() as hub:
        hub.models[LENGTH] = Repository()
        done = engine(
            *("run", "rewardbench", "--model", LENGTH, "--upload_model_metadata_to_hf"),
            *("--push_results_to_hub", "--hf_entity=lab", "--hf_name=rows", "-o", "run"),
            *("--dataset", write_jsonl("pairs.jsonl", pairs(2))),
            env=hub.environment(tmp_path / "home"),
        )
    assert done.returncode == 0, done.stderr
    outputs = Path("run/baseline/length_outputs.jsonl").read_bytes()
    assert outputs in hub.datasets["lab/rows"].files().values()
    assert b"preference_evaluation" in hub.models[LENGTH].files()["README.md"]

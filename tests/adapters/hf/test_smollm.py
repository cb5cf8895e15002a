"""SmolLM2-135M through the engine, against direct and unbatched transformers."""

import json
import shutil
from pathlib import Path

import pytest

from tests.adapters.hf import tiny
from tests.adapters.hf.tiny import PAIRS, SMOL
from tests.support import ROOT, engine, read_jsonl, write_jsonl

SIDES = ("chosen", "rejected")


@pytest.fixture(scope="module")
def smol(transformers):
    return tiny.smol("CausalLM")


def test_as_a_generator(smol):
    prompts = ["What is the capital of France? One word.", "Write a long story about a dog."]
    rows = [{"prompt": prompt} for prompt in prompts]
    results = tiny.run(tiny.Ask(model=f"hf/{SMOL}", dataset=rows, max_tokens=9))
    replies = [(result.detail["text"], result.detail["finish"]) for result in results]
    assert replies == [tiny.direct_reply(*smol, prompt, 9) for prompt in prompts]
    assert [finish for _, finish in replies] == ["stop", "length"]
    assert results[1].usage.output_tokens == 9


def test_as_a_dpo_policy(smol):
    weights, tokens = smol
    expected = []
    for pair in PAIRS:
        prompt = tokens.apply_chat_template(tiny.conversation(pair, "chosen")[:1], tokenize=False)
        for side in SIDES:
            ids = tiny.ids_of(pair, side, tokens)
            expected.append(sum(tiny.log_probabilities(weights, ids, len(tokens.encode(prompt)))))
    found = tiny.scores(tiny.reward(SMOL, ref_free_type="sum"))
    assert found == pytest.approx(expected, abs=1e-3)


def test_as_a_classifier_with_a_seeded_head(transformers):
    weights, tokens = tiny.smol("SequenceClassification")
    found = tiny.scores(tiny.reward(tiny.save(Path("seeded"), weights, tokens)))
    shutil.rmtree("seeded")
    assert found == pytest.approx(tiny.direct_scores(weights, tokens=tokens), abs=1e-4)
    assert len(set(found)) == len(found)


def test_the_worked_example_from_the_command_line(smol):
    weights, tokens = smol
    rows = [{"prompt": f"{n}?", "chosen": "a", "rejected": "b"} for n in range(12)]
    done = engine(
        *("run", "rewardbench", "--model", SMOL, "--debug", "--json", "-o", "run"),
        *("--recipe", ROOT / "examples/reward_model.py:PER_TEXT"),
        *("--dataset", write_jsonl("pairs.jsonl", rows)),
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["counts"]["scored"] == 10
    row = read_jsonl(f"run/{SMOL}_outputs.jsonl")[0]
    logits = tiny.forward(weights, tokens.encode(row["text_chosen"]))[-1]
    yes, no = tokens.convert_tokens_to_ids(["Yes", "No"])
    assert row["scores_chosen"] == pytest.approx(float(logits[yes] - logits[no]), abs=1e-3)

"""Classifiers, recipes, DPO and generation, on tiny real models.

They are in one file because each process that runs any of them must import transformers.
"""

import json
import logging
import math
from importlib.util import find_spec
from pathlib import Path

import pytest

from adapters.hf import Recipe
from checkers import RewardBench2
from engine import InputError, RewardFunction
from tests.adapters.hf import tiny
from tests.adapters.hf.tiny import BOS, EOS, PAIRS, direct_scores, reward, scores
from tests.support import ROOT, need

pytestmark = pytest.mark.usefixtures("transformers")

TASK = "SequenceClassification"
SIDES = ("chosen", "rejected")
UNEVEN = [
    {"id": n, "prompt": "Why? " * 20, "chosen": "a" * n, "rejected": "b" * (9 - n)}
    for n in range(1, 9)
]


def close_to(expected, tolerance=1e-4):
    return pytest.approx(expected, abs=tolerance)


def seen_by_model(folder, dataset, kind=tiny.RewardBench, recipe=None, **options):
    """The results, and the tokens of each text that reached the model."""
    seen = {}

    def pipeline(batch):
        inputs = zip(batch.inputs["input_ids"], batch.inputs["attention_mask"], strict=True)
        for text, (ids, mask) in zip(batch.texts, inputs, strict=True):
            seen[text] = ids[mask.bool()].tolist()
        return batch.model(**batch.inputs)

    recipe = Recipe(pipeline=pipeline, **recipe or {})
    results = tiny.run(kind(model=folder, dataset=dataset, recipe=recipe, **options))
    return results, [seen[text] for result in results for text in result.detail["texts"]]


class TestClassifiers:
    @pytest.mark.parametrize("batch_size", [None, 1, 3])
    @pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
    def test_a_score_depends_on_neither_batch_nor_padding(self, family, batch_size):
        weights = tiny.model(family, TASK)
        folder = tiny.save("m", weights, tiny.tokenizer(padding_side="left"))
        results = reward(folder, UNEVEN, batch_size=batch_size)
        assert scores(results) == close_to(direct_scores(weights, UNEVEN))
        assert results[0].detail["setup"]["padding"] == "right"

    @pytest.mark.parametrize(
        ("read", "padding"),
        [(lambda states: states[:, -1, 0], "left"), (lambda states: states.mean(1)[:, 0], "none")],
    )
    def test_a_pipeline_that_ignores_the_mask_gets_padding_that_suits_it(self, read, padding):
        weights = tiny.llama()
        recipe = Recipe(loader="AutoModel", pipeline=lambda b: read(b.model(**b.inputs)[0]))
        results = reward(tiny.save("m", weights), UNEVEN, recipe=recipe)
        ids = [tiny.ids_of(pair, side) for pair in UNEVEN for side in SIDES]
        assert scores(results) == close_to(
            [float(read(tiny.forward(weights, i)[None])) for i in ids]
        )
        assert results[0].detail["setup"]["padding"] == padding

    def test_with_no_pad_token_eos_is_used(self):
        weights = tiny.llama(TASK, pad_token_id=None)
        found = scores(reward(tiny.save("m", weights, tiny.tokenizer(pad_token=None)), UNEVEN))
        weights.config.pad_token_id = EOS
        assert found == close_to(direct_scores(weights, UNEVEN))

    def test_bos_comes_once_though_template_and_tokenizer_both_add_it(self, classifier):
        results, [chosen, _] = seen_by_model(classifier, PAIRS[:1])
        assert results[0].detail["texts"][0] == "<s>user: What is 2 + 2?</s>assistant: 4</s>"
        assert (chosen[0], chosen.count(BOS)) == (BOS, 1)

    def test_roles_are_understood_as_people_type_them(self, classifier):
        rows = [
            {"messages": [{"role": asker, "content": "U"}, {"role": answerer, "content": "R"}]}
            for asker, answerer in [(" Human", "ASSISTANT"), ("user", "narrator")]
        ]
        typed, unknown = reward(classifier, rows, chat_template="openbmb", force_chat_template=True)
        assert typed.detail["texts"] == ["User: U\n\nAssistant: R\n\n"]
        assert unknown.error == "a named chat template has no role 'narrator'"

    def test_the_tokenizers_template_wins_unless_forced(self, classifier, caplog):
        with caplog.at_level(logging.INFO, "engine"):
            [result] = reward(classifier, PAIRS[:1], chat_template="raw")
        assert result.detail["setup"]["chat_template"] == "tokenizer"
        assert "--force-chat-template" in caplog.text
        [result] = reward(classifier, PAIRS[:1], chat_template="raw", force_chat_template=True)
        assert result.detail["texts"][0] == "What is 2 + 2?4"

    def test_without_a_template_a_named_one_is_needed_and_eos_is_added(self):
        folder = tiny.save("m", tiny.llama(TASK), tiny.tokenizer(template=None))
        with pytest.raises(InputError, match="has no chat template"):
            reward(folder)
        _, [chosen, _] = seen_by_model(folder, PAIRS[:1], preset="run_rm")
        assert (
            tiny.tokenizer().decode(chosen) == "<s><|user|>\nWhat is 2 + 2?\n<|assistant|>\n4\n</s>"
        )

    @pytest.mark.parametrize(
        ("options", "kept"),
        [
            ({}, slice(1, None)),
            ({"max_length": 50}, slice(1, None)),
            ({"force_truncation": True}, slice(-511, None)),
            ({"preset": "run_rm"}, slice(-2047, None)),
            ({"preset": "run_rm", "max_length": 9, "truncation_side": "right"}, slice(1, 9)),
            ({"kind": RewardBench2}, slice(1, 2048)),
        ],
    )
    def test_each_command_truncates_as_its_original(self, classifier, options, kept):
        pair = {"prompt": "Long " * 420, "chosen": "Yes.", "rejected": "No."}
        [result], [chosen, _] = seen_by_model(classifier, [pair], **options)
        whole = tiny.ids_of(pair, "chosen")
        assert chosen == [BOS, *whole[kept]]
        assert result.detail["truncated"] == (chosen != whole)

    def test_a_text_past_a_table_of_positions_fails_alone_or_is_cut(self):
        folder = tiny.save("m", tiny.model("gpt2", TASK, max_position_embeddings=64))
        rows = [PAIRS[0], {**PAIRS[1], "chosen": "long " * 20}]
        fits, too_long = reward(folder, rows)
        assert (fits.status, too_long.status) == ("scored", "error")
        assert "64 tokens" in too_long.error
        assert [r.detail["truncated"] for r in reward(folder, rows, preset="run_rm")] == [
            False,
            True,
        ]

    def test_the_summary_and_files_say_how_the_model_ran(self, classifier):
        reward(
            f"hf/{classifier}",
            out="run",
            output_dir="run",
            preset="run_rm",
            max_length=45,
            torch_dtype="float64",
        )
        summary = json.loads(Path("run/summary.json").read_bytes())
        assert summary["detail"]["truncated_rows"] == 1
        assert summary["detail"]["setup"] == {
            "model_type": "Seq. Classifier",
            "recipe": "default",
            "pairwise": False,
            "chat_template": "tokenizer",
            "padding": "right",
            "truncation": "left, to 45 tokens",
            "device": "cpu",
            "dtype": "float64",
            "quantized": False,
        }
        columns = json.loads(Path(f"run/eval-set-scores{classifier}.json").read_bytes())
        assert (columns["model"], columns["chat_template"]) == (classifier, "tokenizer")
        assert columns["text_rejected"][2] == "<s>user: Say hi</s>assistant: No.</s>"

    def test_8_bit_scores_are_near_the_full_ones(self, classifier):
        need(find_spec("bitsandbytes"), "install the `models` extra")
        results, full = reward(classifier, quantized=True), direct_scores(tiny.llama(TASK))
        assert results[0].detail["setup"]["quantized"]
        assert scores(results) == close_to(full, 0.3)
        assert scores(results) != close_to(full)

    def test_a_head_with_several_outputs_needs_a_choice(self):
        weights = tiny.llama(TASK, num_labels=3)
        folder = tiny.save("m", weights)
        for choice in (None, 3):
            with pytest.raises(InputError, match="--head-output, from 0 to 2"):
                reward(folder, head_output=choice)
        assert scores(reward(folder, head_output=2)) == close_to(direct_scores(weights, output=2))

    def test_a_model_with_no_head_is_refused(self, policy):
        with pytest.raises(InputError, match=r"no weights for `score\.weight`"):
            reward(policy, out="run", output_dir=Path("results"))
        assert not Path("results").exists()

    def test_files_that_cannot_be_loaded_are_bad_input(self):
        Path(tiny.save("m", tiny.llama(TASK)), "model.safetensors").write_text("cut short")
        with pytest.raises(InputError, match="m cannot be loaded"):
            reward("m")

    def test_a_models_own_code_runs_only_on_request(self):
        folder = Path(tiny.save("m", tiny.llama(TASK)))
        config = json.loads((folder / "config.json").read_bytes())
        config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "own.py").write_text("open('ran', 'w')")
        with pytest.raises(InputError, match="--trust-remote-code"):
            reward("m")
        assert not Path("ran").exists()

    def test_torch_running_out_of_memory_halves_the_batch(self, classifier):
        import torch

        def pipeline(batch):
            if len(batch.texts) > 4:
                torch.empty(2**60, dtype=torch.uint8)
            sizes.append(len(batch.texts))
            return batch.model(**batch.inputs)

        sizes = []
        found = scores(reward(classifier, UNEVEN, recipe=Recipe(pipeline=pipeline)))
        assert found == close_to(direct_scores(tiny.llama(TASK), UNEVEN))
        assert max(sizes) == 4


def save_with_head(backbone, prefix, head, layers, **config):
    """A checkpoint with the weights' names of a family. Returns what it should compute."""
    from safetensors.torch import save_file

    folder = Path(tiny.save("m", backbone))
    weights = {f"{prefix}.{name}": value for name, value in backbone.state_dict().items()}
    weights |= {f"{head}.{name}": value for name, value in layers.state_dict().items()}
    save_file(
        {name: value.clone() for name, value in weights.items()}, folder / "model.safetensors"
    )
    written = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(written | config))
    ids = [tiny.ids_of(pair, side) for pair in UNEVEN for side in SIDES]
    return [layers(tiny.forward(backbone, each)[-1].clone()).item() for each in ids]


def layers_of(hidden, bias):
    from torch.nn import Linear, ReLU, Sequential

    if hidden:
        return Sequential(Linear(32, hidden), ReLU(), Linear(hidden, 1))
    return Linear(32, 1, bias=bias)


class TestRecipes:
    @pytest.mark.parametrize(
        ("recipe", "prefix", "head", "hidden", "bias", "sign", "tolerance"),
        [
            ("openbmb/UltraRM-13b", "model", "regression_head", 0, False, 1, 1e-4),
            ("Nexusflow/Starling-RM-34B", "transformer", "v_head", 0, False, 1, 1e-4),
            ("PKU-Alignment/beaver-7b-v1.0-reward", "model", "score_head", 0, True, 1, 1e-4),
            ("PKU-Alignment/beaver-7b-v2.0-cost", "model", "score_head", 0, True, -1, 1e-4),
            ("Ray2333/GRM-llama3-8B-sftreg", "model", "v_head.summary", 1024, True, 1, 1e-4),
            ("infly/INF-ORM-Llama3.1-70B", "model", "score", 32, True, 1, 0.03),
        ],
    )
    def test_thin_heads(self, recipe, prefix, head, hidden, bias, sign, tolerance):
        expected = save_with_head(tiny.llama(), prefix, head, layers_of(hidden, bias))
        found = scores(reward("m", UNEVEN, recipe=recipe))
        assert found == close_to([sign * score for score in expected], tolerance)

    def test_openassistants_architecture_is_known_by_its_type(self):
        backbone, layers = tiny.model("gpt_neox"), layers_of(0, True)
        expected = save_with_head(
            backbone, "gpt_neox", "out_proj", layers, model_type="gpt_neox_reward_model"
        )
        assert scores(reward("m", UNEVEN)) == close_to(expected)

    def test_olmoe_is_known_by_its_type(self):
        backbone = tiny.model("olmoe", num_experts=2, num_experts_per_tok=1)
        expected = save_with_head(backbone, "model", "score", layers_of(0, False))
        assert scores(reward("m", UNEVEN)) == close_to(expected)

    def test_a_recipes_dtype_overrides_the_flag(self, classifier):
        results = reward(classifier, recipe=Recipe(dtype="bfloat16"), torch_dtype="float64")
        assert results[0].detail["setup"]["dtype"] == "bfloat16"

    def test_a_reward_token_ends_a_text_that_is_never_cut(self, classifier):
        settings = {"add_special_tokens": False, "last_token": lambda _: 99, "truncates": False}
        _, [chosen, _] = seen_by_model(
            classifier, PAIRS[:1], recipe=settings, preset="run_rm", max_length=5
        )
        assert chosen == [*tiny.ids_of(PAIRS[0], "chosen"), 99]

    @pytest.mark.parametrize(
        "shape",
        [
            lambda logits: logits,
            lambda logits: logits[:, 0],
            lambda logits: logits.squeeze(),
            lambda logits: (logits, None),
            lambda logits: logits.tolist(),
            lambda logits: list(logits[:, 0]),
            lambda logits: {"rewards": logits * 0, "score": logits},
            lambda logits: [{"label": "LABEL_0", "score": float(each)} for each in logits],
        ],
    )
    def test_tensors_and_dictionaries_are_read_alike(self, classifier, shape):
        recipe = Recipe(pipeline=lambda batch: shape(batch.model(**batch.inputs).logits))
        assert scores(reward(classifier, recipe=recipe)) == close_to(
            direct_scores(tiny.llama(TASK))
        )

    def test_a_users_loader_gets_the_arguments_of_from_pretrained(self, classifier, transformers):
        def loader(name, **arguments):
            given.update(arguments)
            return transformers.AutoModelForSequenceClassification.from_pretrained(name)

        given = {}
        found = reward(classifier, recipe=Recipe(loader=loader), attn_implementation="eager")
        assert scores(found) == close_to(direct_scores(tiny.llama(TASK)))
        assert (given["attn_implementation"], given["trust_remote_code"]) == ("eager", False)

    def test_weights_are_freed_at_the_end_unless_they_are_the_users(self, classifier):
        def pipeline(batch):
            used.append(batch.model)
            return batch.model(**batch.inputs)

        used, own = [], tiny.llama(TASK)
        reward(classifier, recipe=Recipe(pipeline=pipeline))
        assert used[0].score.weight.numel() == 0
        found = reward(classifier, recipe=Recipe(loader=lambda *_, **__: own))
        assert scores(found) == close_to(direct_scores(own))

    def test_a_pipeline_that_gives_too_few_scores_is_refused(self, classifier):
        with pytest.raises(InputError, match=r"gave 1 score\(s\) for 3 texts"):
            reward(classifier, recipe=Recipe(pipeline=lambda batch: [0.0]))

    @pytest.mark.parametrize(
        "recipe",
        ["RLHFlow/pair-preference-model-LLaMA3-8B", f"{ROOT}/examples/reward_model.py:PAIRWISE"],
    )
    def test_a_pairwise_model_sees_both_orders(self, policy, recipe):
        [result] = reward(policy, PAIRS[1:2], "run", recipe=recipe, preset="run_rm")
        forwards, backwards = result.detail["texts"]
        assert forwards.index("apple") < forwards.index("carrot")
        assert backwards.index("apple") > backwards.index("carrot")
        tokens, weights = tiny.tokenizer(), tiny.llama("CausalLM")
        a, b = tokens.convert_tokens_to_ids(["A", "B"])
        one, other = (
            tiny.forward(weights, tokens.encode(text, add_special_tokens=False))[-1]
            for text in (forwards, backwards)
        )
        odds = [float(one[a] - one[b]), float(other[a] - other[b])]
        probabilities = [1 / (1 + math.exp(-each)) for each in odds]
        assert result.detail["scores"] == close_to(odds if ":" in recipe else probabilities)
        assert result.score == (odds[0] > odds[1])
        assert Path("run/eval-set").exists()
        assert not Path("run/eval-set-scores").exists()

    def test_a_pairwise_model_is_refused_where_answers_are_scored_alone(self, policy):
        recipe = "RLHFlow/pair-preference-model-LLaMA3-8B"
        with pytest.raises(InputError, match="only compares two answers"):
            tiny.run(RewardBench2(model=policy, dataset=PAIRS, recipe=recipe))
        with pytest.raises(InputError, match="only compares two answers"):
            reward(policy, [{"messages": tiny.conversation(PAIRS[0], "chosen")}], recipe=recipe)


def answer_log_probabilities(weights, pairs=PAIRS):
    """The prompt is BOS, `user: `, the text and EOS. The third pair's answer repeats it."""
    return [
        tiny.log_probabilities(weights, tiny.ids_of(pair, side), 8 + len(pair["prompt"]))
        for pair in pairs
        for side in SIDES
    ]


class TestDpo:
    def test_the_reward_is_the_policys_sum_less_the_references(self, policy):
        reference = tiny.llama("CausalLM", seed=1)
        pairs = PAIRS + [{**pair, "id": f"u{pair['id']}"} for pair in UNEVEN]
        found = reward(
            policy, pairs, "run", ref_model=tiny.save("ref", reference), preset="run_dpo"
        )
        ours = answer_log_probabilities(tiny.llama("CausalLM"), pairs)
        theirs = answer_log_probabilities(reference, pairs)
        expected = [sum(a) - sum(b) for a, b in zip(ours, theirs, strict=True)]
        assert scores(found) == close_to(expected, 1e-3)
        entry = json.loads(Path(f"run/eval-set{policy}.json").read_bytes())
        assert (entry["model_type"], entry["ref_model"]) == ("DPO", "ref")

    @pytest.mark.parametrize(
        ("kind", "reduce"),
        [
            ("sum", sum),
            ("norm", lambda each: -math.hypot(*each)),
            (None, lambda each: sum(each) / len(each)),
        ],
    )
    def test_the_reference_free_kinds(self, policy, kind, reduce):
        found = reward(policy, out="run", output_dir="run", preset="run_dpo", ref_free_type=kind)
        expected = map(reduce, answer_log_probabilities(tiny.llama("CausalLM")))
        assert scores(found) == close_to(list(expected), 1e-3)
        columns = json.loads(Path(f"run/eval-set-scores{policy}_ref_free.json").read_bytes())
        assert (columns["model"], columns["model_type"]) == (policy, "DPO Ref. Free")
        assert columns["prompt"] == [pair["prompt"] for pair in PAIRS]
        assert "id" not in columns

    def test_absent_special_tokens_are_added_and_a_merged_boundary_moves_back(self):
        weights = tiny.llama("CausalLM")
        tokens = tiny.tokenizer(
            "{% for m in messages %}{{ m.content }}{% endfor %}", bos_token=None
        )
        pair = {"prompt": "Q\n", "chosen": "\nA", "rejected": "B"}
        found = reward(tiny.save("m", weights, tokens), [pair], ref_free_type="sum")
        merged, apart = (
            [EOS, *tokens.convert_tokens_to_ids(each), EOS]
            for each in (["Q", "\n\n", "A"], ["Q", "\n", "B"])
        )
        expected = [
            sum(tiny.log_probabilities(weights, *case)) for case in ((merged, 2), (apart, 3))
        ]
        assert scores(found) == close_to(expected)

    @pytest.mark.parametrize("answer", [200, 2000])
    def test_the_longer_answer_cuts_the_prompt_of_both_and_then_itself(self, policy, answer):
        pair = {"prompt": "abcde" * 380, "chosen": "x" * answer, "rejected": "No."}
        [result] = reward(policy, [pair], ref_free_type="avg")
        for side, found in zip(SIDES, result.detail["scores"], strict=True):
            ids = tiny.ids_of(pair, side)
            each = tiny.log_probabilities(tiny.llama("CausalLM"), ids[1908 - 128 :][:2048], 128)
            assert found == close_to(sum(each) / len(each))
        assert result.detail["truncated"]

    def test_policy_and_reference_must_differ_and_share_a_tokenizer(self, policy):
        with pytest.raises(InputError, match="is the model itself"):
            reward(policy, ref_model=policy)
        other = Path(tiny.save("other", tiny.llama("CausalLM")), "tokenizer.json")
        written = json.loads(other.read_bytes())
        vocabulary = written["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        other.write_text(json.dumps(written))
        with pytest.raises(InputError, match="do not share a tokenizer"):
            reward(policy, ref_model="other")


GROUPS = [
    {"id": n, "prompt": prompt, "chosen": chosen, "rejected": rejected}
    for n, (prompt, chosen, rejected) in enumerate(
        [
            ("Why? " * 12, "Because.", "Because it is so, and always was, and always will be."),
            ("Why? " * 12, "No.", "Because."),
            ("How?", "Like this, and then like that, and then once more.", "Thus."),
        ]
    )
]


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens in each call of an embedding of words, since the model was checked."""
    import torch

    from adapters.local.rewards import LocalReward

    def embed(layer, ids):
        if layer.num_embeddings == 100:
            counts.append(ids.numel())
        return usual(layer, ids)

    def loaded(*arguments):
        counts.clear()
        start(*arguments)

    counts, usual, start = [], torch.nn.Embedding.forward, LocalReward.__init__
    monkeypatch.setattr(torch.nn.Embedding, "forward", embed)
    monkeypatch.setattr(LocalReward, "__init__", loaded)
    return counts


def distinct_prefixes(pairs):
    texts = [tiny.ids_of(pair, side) for pair in pairs for side in SIDES]
    return len({tuple(ids[:end]) for ids in texts for end in range(1, len(ids) + 1)})


class TestSharedPrefixes:
    @pytest.fixture(autouse=True)
    def _one_round(self, monkeypatch):
        monkeypatch.setattr("adapters.hf.batching._LONGEST_GATHERING", 60)

    @pytest.mark.parametrize(
        ("family", "settings", "options"),
        [
            ("llama", {"num_key_value_heads": 1}, {}),
            ("llama", {}, {"attn_implementation": "eager"}),
            ("qwen3", {"num_key_value_heads": 1, "head_dim": 8}, {}),
            ("gpt2", {}, {}),
            ("gpt_neox", {}, {}),
            ("gemma2", {"num_key_value_heads": 1, "attn_logit_softcapping": 0.5}, {}),
        ],
    )
    def test_each_is_computed_once_for_the_same_scores(self, computed, family, settings, options):
        weights = tiny.model(family, TASK, num_hidden_layers=2, **settings)
        found = scores(reward(tiny.save("m", weights), GROUPS, **options))
        assert computed == [distinct_prefixes(GROUPS)]
        assert found == close_to(direct_scores(weights, GROUPS))

    def test_a_training_group_shares_its_prompt_and_the_model_stays_loaded(
        self, computed, classifier
    ):
        pairs = [{**GROUPS[0], "chosen": f"{n} cats", "rejected": f"{n} dogs"} for n in range(4)]
        with RewardFunction(tiny.RewardBench(model=classifier)) as reward:
            reward(["A first step"], ["loads it."])
            answers = [pair[side] for pair in pairs for side in SIDES]
            found = reward([GROUPS[0]["prompt"]] * 8, answers)
        assert computed[1:] == [distinct_prefixes(pairs)]
        assert found == close_to(direct_scores(tiny.llama(TASK), pairs))

    def test_dpo_shares_them_in_both_models(self, computed, policy):
        reward(policy, GROUPS, ref_model=tiny.save("ref", tiny.llama("CausalLM", seed=1)))
        assert computed == [distinct_prefixes(GROUPS)] * 2

    @pytest.mark.parametrize(
        ("family", "settings"),
        [
            ("bert", {}),
            ("bloom", {}),
            ("mistral", {"num_key_value_heads": 1, "sliding_window": 70}),
            ("mistral", {"num_key_value_heads": 1, "sliding_window": 8}),
            ("jamba", {"num_key_value_heads": 1, "attn_layer_period": 2, "attn_layer_offset": 1}),
        ],
    )
    def test_models_and_texts_that_it_would_change_are_scored_as_before(
        self, computed, family, settings
    ):
        extra = {"num_experts": 1, "use_mamba_kernels": False} if family == "jamba" else {}
        weights = tiny.model(family, TASK, num_hidden_layers=2, **settings, **extra)
        found = scores(reward(tiny.save("m", weights), GROUPS))
        assert sum(computed) > distinct_prefixes(GROUPS)
        assert found == close_to(direct_scores(weights, GROUPS))

    def test_a_pipeline_that_tokenizes_for_itself_is_not_given_others_states(self, classifier):
        def pipeline(batch):
            texts = [text.replace("Because", "Since") for text in batch.texts]
            inputs = batch.tokenizer(texts, padding=True, add_special_tokens=False)
            return batch.model(**inputs.convert_to_tensors("pt"))

        changed = json.loads(json.dumps(GROUPS).replace("Because", "Since"))
        found = scores(reward(classifier, GROUPS, recipe=Recipe(pipeline=pipeline)))
        assert found == close_to(direct_scores(tiny.llama(TASK), changed))

    def test_the_gpus_single_call_is_given_each_texts_queries_and_keys(self, monkeypatch, computed):
        """FlashAttention needs a GPU, so its documented arithmetic stands in for it."""
        import torch
        from torch.nn.attention import varlen
        from torch.nn.attention.bias import causal_lower_right

        from adapters.hf import attention, packing

        def flash(q, k, v, cu_q, cu_k, max_q, max_k, *, window_size, **settings):
            assert (max_q, max_k, window_size) == (cu_q.diff().max(), cu_k.diff().max(), (-1, 0))
            parts = [t.split(cu.diff().tolist()) for t, cu in ((q, cu_q), (k, cu_k), (v, cu_k))]
            return torch.cat(
                [
                    torch.nn.functional.scaled_dot_product_attention(
                        *(each.transpose(0, 1) for each in text),
                        causal_lower_right(len(text[0]), len(text[1]))._materialize(),
                        **settings,
                    ).transpose(0, 1)
                    for text in zip(*parts, strict=True)
                ]
            )

        monkeypatch.setattr(varlen, "varlen_attn", flash)
        monkeypatch.setattr(packing, "_kinds_for", lambda model: [attention.AllAtOnce])
        weights = tiny.llama(TASK, num_key_value_heads=1, num_hidden_layers=2)
        found = scores(reward(tiny.save("m", weights), GROUPS))
        assert computed == [distinct_prefixes(GROUPS)]
        assert found == close_to(direct_scores(weights, GROUPS))


@pytest.mark.parametrize(
    ("recipe", "quantiles"), [("RLHFlow/ArmoRM-Llama3-8B-v0.1", 0), ("nicolinho/QRM-Llama3-8B", 3)]
)
def test_gated_heads_load_without_their_own_code(monkeypatch, recipe, quantiles):
    import torch
    from msgspec.structs import replace
    from safetensors.torch import save_file
    from torch.nn import BatchNorm1d, Linear, ReLU

    from adapters.hf import families, gated

    marker = [EOS, *tiny.tokenizer().encode("assi", add_special_tokens=False)]
    monkeypatch.setattr(gated, "_END_OF_PROMPT", marker)
    backbone, mixing = tiny.llama(), torch.randn(4, 4)
    rewards = Linear(32, 4 * (quantiles or 1), bias=False)
    hidden = [Linear(32, 8, bias=False), ReLU(), BatchNorm1d(8)] if quantiles else [Linear(32, 8)]
    gate = torch.nn.Sequential(*hidden, Linear(8, 4))
    gate(torch.randn(9, 32) * 5)  # gives the batch norm statistics of its own
    gate.eval()
    folder = Path(tiny.save("m", backbone))
    parts = {"model": backbone, "regression_layer": rewards, "gating.layers": gate}
    named = {
        f"{n}.{k}": v.clone() for n, part in parts.items() for k, v in part.state_dict().items()
    }
    named |= {"reward_transform_matrix": mixing, "gating.logit_scale": torch.tensor([1.5])}
    save_file(named, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    config |= {"num_objectives": 4, "gating_hidden_dim": 8, "gating_n_hidden": 1}
    config |= {"gating_temperature": 2, "auto_map": {"AutoModel": "missing.Model"}}
    config |= {"num_quantiles": quantiles} if quantiles else {}
    (folder / "config.json").write_text(json.dumps(config))

    def expected(pair, side):
        states = tiny.forward(backbone, tiny.ids_of(pair, side)).clone()
        prompt = states[None, len(pair["prompt"]) + 7]
        logits = gate(prompt) if quantiles else gate[1](gate[0](prompt).relu())
        each = rewards(states[-1]).view(4, -1).mean(1) @ mixing
        return (1.5 * (logits[0] / 2).softmax(0) @ each).item()

    wanted = [expected(pair, side) for pair in PAIRS for side in SIDES]
    in_full = replace(families.BUILT_IN[recipe], dtype=None)
    assert scores(reward("m", recipe=in_full)) == close_to(wanted)
    assert scores(reward("m", recipe=recipe)) == close_to(wanted, 0.1)


class TestGeneration:
    def ask(self, folder, rows, **options):
        return tiny.run(tiny.Ask(model=f"hf/{folder}", dataset=rows, **options))

    def test_batched_replies_are_those_of_greedy_decoding(self, policy):
        rows = [{"prompt": "Hello there" + "!" * n, "max_tokens": 6 + n % 2} for n in range(6)]
        found = [(r.detail["text"], r.detail["finish"]) for r in self.ask(policy, rows)]
        weights, tokens = tiny.llama("CausalLM"), tiny.tokenizer()
        assert found == [tiny.direct_reply(weights, tokens, *row.values()) for row in rows]

    def test_a_temperature_samples(self, policy):
        results = self.ask(policy, [{"prompt": "Hi"}] * 8, max_tokens=8, temperature=2.0)
        assert len({result.detail["text"] for result in results}) > 1

    def test_the_context_caps_a_reply_and_an_over_long_prompt_fails_alone(self):
        folder = tiny.save("m", tiny.llama("CausalLM", max_position_embeddings=24))
        fits, too_long = self.ask(folder, [{"prompt": "Hi"}, {"prompt": "Far too long"}])
        usage = fits.usage
        assert (usage.input_tokens, usage.output_tokens, fits.detail["finish"]) == (20, 4, "length")
        assert too_long.error == "the prompt has 30 tokens, and the model takes 24"

    def test_a_named_template_wins_and_gets_one_bos(self, policy):
        [result] = self.ask(policy, [{"prompt": "Hi"}], chat_template="openbmb", max_tokens=1)
        assert result.usage.input_tokens == len(["<s>", *"User: Hi", "\n\n", *"Assistant:"])

    def test_a_think_block_that_the_template_opens_is_part_of_the_reply(self):
        tokens = tiny.tokenizer(tiny.TEMPLATE + "<think>\n")
        folder = tiny.save("m", tiny.llama("CausalLM"), tokens)
        [result] = self.ask(folder, [{"prompt": "Hi"}], max_tokens=2)
        assert result.detail["text"].startswith("<think>")

    def test_what_cannot_be_honoured_is_dropped_only_if_it_is_a_preference(self, policy):
        [result] = self.ask(policy, [{"prompt": "Hi", "json_schema": {}}], max_tokens=1)
        assert list(result.detail["dropped"]) == ["json_schema"]
        with pytest.raises(InputError, match="cannot take `reasoning_effort`"):
            self.ask(policy, [{"prompt": "Hi"}], reasoning_effort="low")


@pytest.mark.anyio
async def test_leaving_a_stream_stops_generation_in_mid_batch():
    from engine import Engine

    endless = tiny.llama("CausalLM", max_position_embeddings=10**7)
    endless.lm_head.weight.data.zero_()  # the first token always wins, and that is not EOS
    rows = [
        {"prompt": "A far longer prompt goes first, and alone", "max_tokens": 1},
        {"prompt": "Hi"},
    ]
    benchmark = tiny.Ask(model=f"hf/{tiny.save('m', endless)}", dataset=rows)
    async with Engine() as engine, engine.stream(benchmark) as results:
        assert (await anext(results)).id == "1"


class TestGpus:
    """Leasing is real, though this build of torch then computes on the CPU."""

    @pytest.fixture(autouse=True)
    def _two_gpus(self, _on_the_cpu, monkeypatch):
        import torch

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def ensemble(self, policy, size):
        return tiny.Ask(model=[f"hf/{policy}"] * size, dataset=[{"prompt": "Hi"}], max_tokens=1)

    def test_an_ensemble_that_needs_more_than_exist_is_refused(self, policy):
        with pytest.raises(InputError, match=r"needs 3 GPU\(s\), and 2 can be used"):
            tiny.run(self.ensemble(policy, 3))
        assert tiny.run(self.ensemble(policy, 3), holders_per_gpu=2)[0].status == "scored"

    @pytest.mark.anyio
    async def test_ensembles_take_turns_and_give_everything_back(self, policy):
        from engine import Engine
        from engine.tasks import gather

        async with Engine() as engine:
            with pytest.raises(InputError, match="no weights"):
                await engine.run(tiny.RewardBench(model=policy, dataset=PAIRS, num_gpus=2))
            summaries = await gather([engine.run(self.ensemble(policy, 2)) for _ in range(3)])
        assert [summary.counts.scored for summary in summaries] == [1, 1, 1]

    def test_a_gpu_that_the_process_cannot_see_is_refused(self, policy):
        with pytest.raises(InputError, match="GPU 0 is not one that this process can see"):
            tiny.run(self.ensemble(policy, 1), gpu_ids=[0])

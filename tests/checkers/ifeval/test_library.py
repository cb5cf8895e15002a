import json
import subprocess
import sys

import pytest

import checkers.ifeval
from checkers.ifeval import (
    BaseInstruction,
    BaseLanguageProcessor,
    Config,
    Evaluator,
    InputExample,
    InstructionRegistry,
    LanguageRegistry,
    get_default_dataset,
    grade,
    instruction_registry,
    read_input_examples,
    read_responses,
    read_responses_list,
    write_outputs,
)
from tests.support import ROOT, read_jsonl, write_jsonl

EXAMPLES = ROOT / "examples/ifeval"
NO_COMMA = InputExample(["punctuation:no_comma"], "Be brief.", [{}])


def test_every_public_name_is_there_and_none_is_imported_early():
    assert all(getattr(checkers.ifeval, name) for name in checkers.ifeval.__all__)
    code = "import sys, checkers.ifeval; print({'punkt', 'pymorphy3'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_the_packages_program_runs_even_inside_an_event_loop(tmp_path, capsys):
    evaluator = Evaluator(instruction_registry)
    examples = read_input_examples(EXAMPLES / "prompts.jsonl")
    report, outputs = evaluator.evaluate(examples, read_responses(EXAMPLES / "responses.jsonl"))
    strict = report["eval_results_strict"]
    totals = ("prompt_correct", "prompt_total", "instruction_correct", "instruction_total")
    assert [strict[name] for name in totals] == [5, 8, 10, 13]
    assert strict["category_accuracy"]["detectable_format"] == 2 / 3
    assert report["eval_results_loose"]["prompt_accuracy"] == 6 / 8

    write_outputs(tmp_path / "new/loose.jsonl", outputs["eval_results_loose"])
    record = read_jsonl(tmp_path / "new/loose.jsonl")[7]
    assert list(record) == sorted(record)
    assert record["follow_instruction_list"] == [True, False]
    assert "wünsche" in (tmp_path / "new/loose.jsonl").read_text(encoding="utf-8")

    evaluator.print_report(report)
    assert "62.50%" in capsys.readouterr().out


def test_one_response_strictly_and_loosely():
    evaluator, text = Evaluator(), "Well, here:\nDone."
    assert not evaluator.test_instruction_following_strict(NO_COMMA, text).follow_all_instructions
    assert evaluator.test_instruction_following_loose(NO_COMMA, text).follow_all_instructions


def test_a_prompt_with_no_response_is_counted():
    other = InputExample(["punctuation:no_comma"], "Another.", [{}])
    plain, _ = Evaluator().evaluate([NO_COMMA, other], {"Be brief.": "Yes"})
    hard, _ = Evaluator().evaluate_pass_at_k_hard([NO_COMMA, other], {"Be brief.": ["Yes", ","]})
    for report in (plain["eval_results_strict"], hard["eval_results_strict"]):
        assert (report["prompt_accuracy"], report["prompt_missing"]) == (0.5, 1)


def test_pass_at_k_needs_enough_responses():
    lists = {"Be brief.": ["Yes", ",", ",", ","]}
    _, (record,) = Evaluator().evaluate_pass_at_k([NO_COMMA], lists, 2)
    assert record.pass_at_k_score_strict == 0.5
    with pytest.raises(ValueError, match=r"'Be brief.' has 4 response"):
        Evaluator().evaluate_pass_at_k([NO_COMMA], lists, 5)
    with pytest.raises(ValueError, match="at least 1"):
        Evaluator().evaluate_pass_at_k([NO_COMMA], lists, 0)


def test_a_training_row_gets_a_reward_with_its_reasoning_set_aside():
    row = {
        "prompt": "Hi",
        "instruction_id_list": ["punctuation:no_comma", "startend:quotation"],
        "kwargs": [None, {"relation": None}],
    }
    verdict = grade(row, "<think>a, b</think>Hello")
    assert (verdict.prompt_strict, verdict.instruction_strict) == (False, 0.5)
    assert grade(row, "<think>a, b</think>Hello", keep_reasoning=True).instruction_loose == 0


def test_readers_take_records_and_name_a_bad_line(tmp_path):
    record = {"key": 1, "prompt": "Be brief.", "instruction_id_list": ["punctuation:no_comma"]}
    assert read_input_examples([record, json.dumps(record)]) == [NO_COMMA] * 2
    with pytest.raises(ValueError, match="row 2: missing the field `prompt`"):
        read_input_examples([record, {}])
    rows = [{"prompt": "a", "responses": ["x", None]}, {"prompt": "b", "response": "y"}]
    assert read_responses_list(write_jsonl(tmp_path / "r.jsonl", rows[:1])) == {"a": ["x", ""]}
    with pytest.raises(ValueError, match=r"r.jsonl:2: missing the field `responses`"):
        read_responses_list(write_jsonl(tmp_path / "r.jsonl", rows))


def test_the_default_sets_are_two_files_of_one_repository(tmp_path):
    """A local folder that has the repository's name and layout stands in for the Hub."""
    folder = tmp_path / "kaleinaNyan/instruction-following-eval"
    folder.mkdir(parents=True)
    for language, name in (("en", "prompts.jsonl"), ("ru", "prompts_ru.jsonl")):
        lines = (EXAMPLES / name).read_text(encoding="utf-8").splitlines()
        write_jsonl(folder / f"{language}.jsonl", [{"content": line} for line in lines])
    assert get_default_dataset() == read_input_examples(EXAMPLES / "prompts.jsonl")
    assert get_default_dataset("ru") == read_input_examples(EXAMPLES / "prompts_ru.jsonl")
    with pytest.raises(ValueError, match="unknown language `de`"):
        get_default_dataset("de")


def test_an_instruction_may_be_a_class_and_may_be_shared_between_registries():
    registry = InstructionRegistry()

    @registry.register("own:starts")
    class Starts(BaseInstruction):
        def __init__(self, prefix):
            self._prefix = prefix

        def check_following(self, value):
            return value.startswith(self._prefix)

    registry.register("own:title")(instruction_registry.get_instruction("detectable_format:title"))
    assert registry.get_instruction("own:starts") is Starts
    assert registry.create_instruction("own:starts", prefix="A").check_following("Ant")
    example = InputExample(["own:starts", "own:title"], "", [{"prefix": "B"}, {}])
    assert grade(example, "A <<title>>", registry).strict == [False, True]
    with pytest.raises(ValueError, match="unknown instruction"):
        registry.create_instruction("punctuation:no_comma")
    with pytest.raises(ValueError, match="prefix"):
        grade(InputExample(["own:starts"], "", [{}]), "A", registry)


def test_a_language_gets_every_rule_and_an_own_rule_gets_the_language():
    languages = LanguageRegistry()

    @languages.register("ja")
    class Japanese(BaseLanguageProcessor):
        def count_words(self, text):
            return len(text)

    registry = InstructionRegistry(languages.create_processor("ja"))

    @registry.register("own:native")
    def native(text, processor):
        return processor.detect_language(text) == processor.code

    kwargs = [{"num_words": 5, "relation": "at least"}, {}]
    example = InputExample(["length_constraints:number_words", "own:native"], "", kwargs)
    assert grade(example, "これはとても良い天気ですね", registry).strict == [True, True]
    assert grade(example, "Yes", registry).strict == [False, False]


def test_the_example_of_own_rules_runs():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "own_rules.py"], text=True)
    assert "strict=[True, False]" in printed
    assert "wanted at most 1 exclamation marks, found 2" in printed


def test_a_config_keeps_keys_that_it_does_not_know():
    config = Config.from_dict({"language": "ru", "note": "mine"})
    assert (config.language, config["note"], config.extra) == ("ru", "mine", {"note": "mine"})
    assert Config.from_dict(config.to_dict()) == config

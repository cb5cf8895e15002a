"""Against the reference scorers' verdicts on real responses."""

import json

import langdetect
import pytest

from checkers import IFEval
from checkers.ifeval import (
    EnglishProcessor,
    Evaluator,
    RussianProcessor,
    read_input_examples,
    read_responses,
)
from checkers.ifeval.detection import DETECTABLE
from engine import Engine
from tests.support import read_jsonl, write_jsonl

GPT4 = "input_response_data_gpt4_20231107_145030.jsonl"
SETS = {
    "en_gpt4": ("input_data_2023-11.jsonl", GPT4),
    "en_example": ("input_data_2023-11.jsonl", "example_en_responses.jsonl"),
    "ru_example": ("ruIFEval.jsonl", "example_ru_responses.jsonl"),
    "ru_gemini": ("ruIFEval_v0.1.jsonl", "response_gemini_pro_v0.1.jsonl"),
}
METRICS = ("prompt_strict", "instruction_strict", "prompt_loose", "instruction_loose")


@pytest.fixture
def data(shared_data):
    return shared_data / "ifeval"


def figures(metrics):
    return [round(100 * metrics[name].value, 2) for name in METRICS]


def corrected(data, name):
    verdicts = {str(row.pop("key")): row for row in read_jsonl(data / f"expected/{name}.jsonl")}
    exceptions = json.loads((data / "expected/exceptions.json").read_text())
    for fix in exceptions["russian_latin_keywords"].get(name, []):
        for mode in ("strict", "loose"):
            verdicts[str(fix["key"])][mode][fix["index"]] = fix[f"corrected_{mode}"]
    return verdicts


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("en_gpt4", [77.08, 83.69, 79.67, 85.61]),
        ("en_example", [49.72, 61.15, 54.53, 65.35]),
        ("ru_example", [42.14, 53.36, 45.29, 56.12]),
        ("ru_gemini", [52.50, 63.67, 55.64, 66.67]),
    ],
)
async def test_every_verdict_is_the_references(data, tmp_path, name, published):
    prompts, responses = (data / file for file in SETS[name])
    async with Engine() as engine:
        benchmark = IFEval(dataset=prompts, responses=responses, language=name[:2])
        summary = await engine.run(benchmark, out="run")
    found = {
        result["id"]: {mode: result["detail"][mode] for mode in ("strict", "loose")}
        for result in read_jsonl(tmp_path / "run/results.jsonl")
    }
    assert found == corrected(data, name)
    assert figures(summary.reference_metrics) == published
    assert (summary.metrics == summary.reference_metrics) == name.startswith("en")
    assert summary.counts.error == responses.read_text().count('"$ERROR$"')


@pytest.mark.parametrize("name", SETS)
def test_every_count_and_language_is_the_references(data, name):
    language = RussianProcessor() if name.startswith("ru") else EnglishProcessor()
    prompts, responses = read_jsonl(data / SETS[name][0]), read_responses(data / SETS[name][1])
    found = [
        {
            "key": row["key"],
            "sentences": language.count_sentences(text := responses[row["prompt"]]),
            "words": language.count_words(text),
            "capital_words": sum(map(str.isupper, language.word_tokenize(text))),
            "language": language.detect_language(text),
        }
        for row in prompts
    ]
    assert found == read_jsonl(data / f"expected/{name}.measures.jsonl")


async def test_the_reworded_prompt_stays_in_our_denominator_only(data):
    async with Engine() as engine:
        summary = await engine.run(IFEval(dataset=data / "input_data.jsonl", responses=data / GPT4))
    assert summary.detail["missing"] == ["2785"]
    assert summary.metrics["prompt_strict"].value == 417 / 541
    assert figures(summary.reference_metrics) == [77.22, 83.77, 79.81, 85.70]


async def test_pass_at_k_is_the_packages_from_the_engine_and_the_library(data, tmp_path):
    expected = json.loads((data / "expected/pass_at_k.json").read_text())
    prompts = data / "input_data_2023-11.jsonl"
    first, second = (read_responses(data / SETS[name][1]) for name in ("en_gpt4", "en_example"))
    lists = {prompt: [first[prompt], second[prompt]] for prompt in first}
    rows = [{"prompt": prompt, "responses": texts} for prompt, texts in lists.items()]
    saved = write_jsonl(tmp_path / "lists.jsonl", rows)
    async with Engine() as engine:
        await engine.run(IFEval(dataset=prompts, responses=saved, pass_k=1, pass_k_hard=True), "r")
    reports = json.loads((tmp_path / "r/pass_at_k_metrics_report.json").read_text())
    reports["pass_at_2"], _ = Evaluator().evaluate_pass_at_k(read_input_examples(prompts), lists, 2)
    for name in ("pass_at_k_hard", "pass_at_1", "pass_at_2"):
        assert reports[name] == {mode: pytest.approx(each) for mode, each in expected[name].items()}


def test_detection_agrees_with_langdetect_where_its_draws_decide():
    factory = langdetect.DetectorFactory()
    factory.load_profile(langdetect.detector_factory.PROFILES_DIRECTORY)
    factory.set_seed(0)
    assert set(factory.get_lang_list()) == DETECTABLE
    words = "THE no, MAR radio hotel Да мир taxi OK casa नमस्ते ok! menu a@b.co Việt 東京".split()  # noqa: SIM905
    for text in (
        " ".join(words[start : start + size]) for start in range(13) for size in (1, 2, 4)
    ):
        detector = factory.create()
        detector.append(text)
        assert EnglishProcessor().detect_language(text) == detector.detect(), text

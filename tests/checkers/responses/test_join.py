"""Every benchmark joins saved responses to prompts by one rule, and never by position."""

import json
import random
import re
from pathlib import Path

import pytest

from checkers import IFEval, Judge
from engine import Completion, Engine, InputError
from engine.analysis.kept import ItemReader
from engine.storage.folder import SavedRun


class Agrees:
    async def complete(self, request):
        return Completion("Verdict: yes")


@pytest.fixture(params=["judge", "ifeval"])
def joined(request):
    """Gives the summary, and each prompt's responses in the order of the prompts."""

    async def joined(prompts, responses, out="run"):
        if request.param == "ifeval":
            rows = [row | {"instruction_id_list": ["punctuation:no_comma"]} for row in prompts]
            benchmark = IFEval(dataset=rows, responses=responses)
        else:
            rubric = {"template": "{{ prompt }} {{ response }}", "choices": ["yes", "no"]}
            benchmark = Judge(model=Agrees(), dataset=prompts, responses=responses, **rubric)
        async with Engine() as engine:
            summary = await engine.run(benchmark, out)
        found = {}
        with SavedRun(Path(out)) as run, ItemReader(run, None) as kept:
            for result in run.results:
                found.setdefault(result.id, []).append(response_in(kept.get(result).data))
        return summary, list(found.values())

    return joined


def response_in(data):
    (text,) = set(re.findall(r"<(\w+)>", json.dumps(data))) or [None]
    return text


@pytest.mark.parametrize("seed", range(4))
async def test_the_order_of_the_responses_changes_nothing(joined, seed):
    prompts = [{"prompt": f"Q{n}"} for n in range(6)]
    saved = [{"prompt": f"Q{n}", "response": f"<a{n}_{k}>"} for n in range(6) for k in range(3)]
    _, expected = await joined(prompts, saved)
    assert [sorted(each) for each in expected] == [
        [f"a{n}_{k}" for k in range(3)] for n in range(6)
    ]
    random.Random(seed).shuffle(saved)
    assert (await joined(prompts, saved, "again"))[1] == expected


async def test_lm_evals_numbers_are_no_ids(joined):
    saved = [
        {"doc_id": n, "doc": {"prompt": f"Q{n}"}, "filtered_resps": [f"<a{n}>"]} for n in range(3)
    ]
    _, found = await joined([{"prompt": f"Q{n}"} for n in range(3)], saved)
    assert found == [["a0"], ["a1"], ["a2"]]


async def test_an_id_is_not_joined_to_a_rows_number(joined):
    with pytest.raises(InputError, match="a row's number is no id"):
        await joined([{"prompt": "Q"}], [{"key": 1, "response": "<a>"}])


@pytest.mark.parametrize("saved", ["é a\r\nb", "e\u0301 a\nb", "é\u00a0a\nb"])
async def test_how_a_prompt_was_saved_does_not_matter(joined, saved):
    _, found = await joined([{"prompt": "é a\nb"}], [{"prompt": saved, "response": "<a>"}])
    assert found == [["a"]]


async def test_a_response_to_other_words_is_not_joined_by_its_id(joined):
    prompts = [{"key": 1, "prompt": "Q1"}, {"key": 2, "prompt": "Q2"}]
    saved = [
        {"key": 1, "prompt": "Q1", "response": "<a>"},
        {"key": 2, "prompt": "?", "response": "<b>"},
    ]
    summary, found = await joined(prompts, saved)
    assert found[0] == ["a"] and ["b"] not in found
    assert summary.skipped["responses that have a prompt's id, but answer other words"] == 1


async def test_prompts_with_the_same_words_are_told_apart_or_refused(joined):
    def asked(language):
        return [{"role": "system", "content": f"In {language}."}, {"role": "user", "content": "Q"}]

    prompts = [{"key": name, "prompt": asked(name)} for name in ("fr", "de")]
    saved = [{"key": name, "prompt": "Q", "response": f"<{name}>"} for name in ("de", "fr")]
    assert (await joined(prompts, saved))[1] == [["fr"], ["de"]]
    with pytest.raises(InputError, match="could answer"):
        await joined(prompts, [{"prompt": "Q", "response": "<de>"}], "again")

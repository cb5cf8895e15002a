import pytest

from checkers import Math
from tests.support import in_process, write_jsonl
from tests.support.grading import run, values


@pytest.mark.parametrize("column", ["problem", "Problem"])
async def test_saved_responses_name_their_problem_as_the_data_set_does(column):
    rows = [{column: f"{n} + 1?", "answer": n + 1} for n in range(2)]
    own = {column: "1 + 1?", "response": "2"}
    from_lm_eval = {"doc_id": 1, "doc": rows[0], "resps": [["1"]], "filtered_resps": ["1"]}
    summary = await run(Math(dataset=rows, responses=[own, from_lm_eval]))
    assert (values(summary), summary.counts.scored) == ({"accuracy": 1}, 2)


def test_a_refusal_is_told_from_a_response_that_lacks_an_answer():
    row = {"problem": "Q", "answer": 1, "response": ""}
    write_jsonl("rows.jsonl", [row | {"finish_reason": f} for f in ("content_filter", "stop")])
    printed = in_process("run", "math", "--dataset", "rows.jsonl", "--out", "run").stdout
    assert "a content filter refused, which count as wrong: 1." in printed
    assert "give no answer, and so count as wrong: 1." in printed
    assert in_process("show", "run").stdout.count("a content filter refused") == 1

"""What is recorded of one response."""

from msgspec.structs import asdict

from checkers.ifeval.arguments import odd_keywords
from checkers.ifeval.prompts import Task
from checkers.ifeval.verdicts import Verdict, all_failed
from engine.api import reasoning
from engine.api.models import Completion
from engine.api.records import Outcome
from engine.errors import NoResponse


def unanswered(task: Task) -> Outcome:
    verdict = all_failed(len(task.example.instruction_id_list), "there is no response")
    return Outcome(status="unreadable", detail=_detail(task, None, verdict, missing=True))


def answered(task: Task, reply: Completion, ours: Verdict, theirs: Verdict | None) -> Outcome:
    answer, cut_off = reply.answer, reply.finish == "length"
    if cut_off:  # its start may follow rules that the rest would have broken
        ours, theirs = all_failed(len(ours.strict), "the response was cut off"), theirs or ours
    is_null = task.temperature is None and task.response is None  # the reference leaves it out
    return Outcome(
        # A file may have a mark in the place of a failed request, which the reference grades.
        status="error" if task.failed else "truncated" if cut_off else "scored",
        error=str(NoResponse("its request failed")) if task.failed else None,
        score=float(ours.prompt_strict),
        reference_score=None if is_null else float((theirs or ours).prompt_strict),
        detail=_detail(
            task,
            reply.text,
            ours,
            reference=theirs and {"strict": theirs.strict, "loose": theirs.loose},
            odd_keywords=odd_keywords(task.example.kwargs),
            finish=reply.finish != "stop" and reply.finish,
            columns=task.columns,
            had_reasoning=answer != reply.text,
            **_doubts_about_file(task, reply),
        ),
    )


def _doubts_about_file(task: Task, reply: Completion) -> dict[str, object]:
    """Signs of unseparated reasoning in a saved response. The engine checks generated ones."""
    if task.temperature is not None:
        return {}
    found = reasoning.split(reply.text)
    return {
        "sign_of_reasoning": reasoning.sign_of_reasoning(reply.answer, task.example.prompt),
        "only_closing_marker": found.closed and not found.opened,
    }


def _detail(task: Task, response: str | None, verdict: Verdict, **remarks: object) -> object:
    """A result's `detail`. Empty remarks are left out."""
    return {
        **asdict(verdict),
        "instruction_id_list": task.example.instruction_id_list,
        "prompt": task.example.prompt,
        "response": response,
        **{name: remark for name, remark in remarks.items() if remark},
    }

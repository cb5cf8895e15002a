"""What a command says on stderr about runs that did not end well, and what to do next."""

from pathlib import Path

from msgspec import Struct

from engine.api.records import Summary
from engine.cli.terminal import say
from engine.errors import NoResponse

_CAP_IN_A_FILE = "In a file of runs, raise `max_tokens` there instead. Each run keeps its folder."

_WITHOUT_RESPONSES = (
    "What was finished is saved. Finish the run that writes the responses, or leave their prompts "
    "out of the data set, and then repeat the command."
)


class Ended(Struct):
    title: str
    out: Path
    summary: Summary | None = None
    stopped: str | None = None


def report_unread(ended: list[Ended]) -> bool:
    unread = [end for end in ended if end.summary and end.summary.read_nothing]
    for end in unread:
        say(f"engine: {end.title}: no reply could be read; `engine show {end.out}` lists them.")
    return bool(unread)


def report_gates(ended: list[Ended], *, is_printed: bool) -> bool:
    """Whether any has not passed. As in `compare`, one that is undecided has not.

    The reason goes to stderr, unless the table that `is_printed` has given it already.
    """
    has_failed = False
    for end in ended:
        decision = end.summary and end.summary.complete and end.summary.decision
        if decision and decision.rule == "gate" and decision.outcome != "passed":
            if not is_printed:
                say(f"engine: {end.title}: {decision.reason}")
            has_failed = True
    return has_failed


def explain(ended: list[Ended], *, found_mistake: bool, needs_change: bool) -> None:
    for end in ended:
        prefix = f"engine: {end.title}:" if len(ended) > 1 else "engine:"
        if end.stopped:
            say(f"{prefix} stopped: {end.stopped}")
        for message, count in end.summary.errors.items() if end.summary else ():
            say(f"{prefix} {count} item(s) failed: {message}")
    summaries = [end.summary for end in ended if end.summary and not end.summary.complete]
    refused = sum(summary.refused for summary in summaries)
    if refused and not any(end.stopped for end in ended):
        is_all = all(each.refused == each.counts.error + each.counts.not_run for each in summaries)
        _explain_refusals(refused, summaries, is_all=is_all)
        if is_all:
            return
    if not any(end.stopped for end in ended) and all(map(_lacks_only_responses, summaries)):
        say(_WITHOUT_RESPONSES)
        return
    advice = (
        "Correct the mistake, then repeat the command"
        if found_mistake
        else "Make that change to the command"
        if needs_change
        else "Repeat the same command"
    )
    if len(ended) > 1 and any("--max-tokens" in (end.stopped or "") for end in ended):
        say(_CAP_IN_A_FILE)
    say(f"What was finished is saved. {advice} to go on.")


def _lacks_only_responses(summary: Summary) -> bool:
    return bool(summary.errors) and all(map(NoResponse.is_in, summary.errors))


def _explain_refusals(refused: int, summaries: list[Summary], *, is_all: bool) -> None:
    can_finish = all(summary.refused < summary.counts.planned for summary in summaries)
    say(
        f"The server will refuse {refused:,} item(s) again, unless they or its limits change."
        + is_all * " What was finished is saved."
        + can_finish * " To finish with those as errors, add --accept-refused."
    )

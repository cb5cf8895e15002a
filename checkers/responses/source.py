"""Gives each prompt its responses, and each response's answer without its reasoning."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from checkers.conversations.messages import as_text
from checkers.responses.join import Join
from checkers.responses.layouts import MISSING, Response, read_saved
from checkers.responses.prompts import Prompt
from checkers.responses.turns import Played, exchanges, is_last, padded
from engine.api import reasoning
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.models import Completion, Message, saved_reply
from engine.api.ports import Ports
from engine.datasets.rows import Data, Dataset, can_be_read_twice
from engine.errors import InputError, ItemError, NoResponse

P = TypeVar("P", bound=Prompt)

log = logging.getLogger("engine")

TO_BE_WRITTEN = Response()
"""Stands for a response that the model will write."""

_PROBLEMS = {
    "missing": "it is missing",
    "null": "it is null",
    "failed": "its request failed",
}


class Responses:
    """Responses come from `model`, or else from `saved`, or else from each prompt's own row.

    `member` is the model's number among the run's, and `end` the user's marker for the end of
    reasoning. Where a saved row has both `response` and `responses`, `prefer_list` takes the
    list. With `fixed_temperature`, the model is asked at 0, or at 1 for several samples, unless
    the user has set a temperature.
    """

    def __init__(
        self,
        *,
        model: ChatBenchmark | None = None,
        member: int = 0,
        samples: int = 1,
        system: str | None = None,
        saved: Dataset | None = None,
        prefer_list: bool = True,
        end: str | None = None,
        fixed_temperature: bool = False,
    ) -> None:
        self._model, self._member, self._samples, self._system = model, member, samples, system
        self._saved, self._prefer_list = saved, prefer_list
        self._end = end
        self._preferred = {"temperature": float(samples > 1)} if fixed_temperature else {}
        self._has_warned = False

    async def of(
        self, read: Callable[[Data], AsyncIterator[P]], data: Data, dataset: object
    ) -> AsyncIterator[tuple[P, Sequence[Response]]]:
        """Each prompt that `read` finds in `dataset`, with its samples. There is at least one."""
        if self._saved is None:
            to_write = [TO_BE_WRITTEN] * self._samples
            async for prompt in read(data):
                yield prompt, to_write if self._model else prompt.own_responses()
            return
        # Which prompt a response answers can be known only once all the prompts are.
        held = None if can_be_read_twice(dataset) else [prompt async for prompt in read(data)]
        with closing(Join()) as join:
            number = 0
            async for prompt in _replayed(held) if held else read(data.aside()):
                names = [prompt.name] if prompt.name else []
                join.add_prompt(number := number + 1, prompt.script, names, prompt.row.origin)
            await join.add_responses(read_saved(data, self._saved, prefer_list=self._prefer_list))
            if number and not join.joined:
                raise _nothing_joined(join)
            data.skipped.update(join.unjoined)
            number = 0
            async for prompt in _replayed(held) if held else read(data):
                data.row = prompt.row
                yield prompt, join.responses(number := number + 1) or [MISSING]

    async def reply(
        self, response: Response, prompt: Sequence[Message], ports: Ports, **preferred: Any
    ) -> Completion:
        """The response as a reply, whose `answer` is what to grade. Raises if there is none."""
        if response.problem:
            raise NoResponse(_PROBLEMS[response.problem])
        if response.text is not None:
            return self.read(response, prompt)
        assert self._model
        request = self._model.request(
            _with_system(self._system, prompt), **self._preferred | preferred
        )
        return await ports.complete(request, self._member)

    async def play(
        self, response: Response, prompt: Sequence[Message], later: Sequence[str], ports: Ports
    ) -> Played:
        """Answer the turns in order, each with the answers so far. Raises if the first fails."""
        if response != TO_BE_WRITTEN:
            return _as_played(prompt, later, self.answers(response, prompt, len(later) + 1))
        answers: list[Response] = []
        while len(answers) <= len(later) and not (answers and is_last(answers[-1])):
            try:
                reply = await self.reply(response, [*prompt, *exchanges(answers, later)], ports)
            except ItemError as failure:
                if not answers:
                    raise
                return Played(prompt, later, answers, str(failure))
            answers.append(Response(reply.answer, reply.finish))
        return Played(prompt, later, answers)

    def answers(self, saved: Response, prompt: Sequence[Message], turns: int) -> list[Response]:
        """A saved response's answer to each turn, without reasoning."""
        answers: list[Response] = []
        for each in (saved, *saved.later)[:turns]:
            if each.problem:
                return padded([*answers, Response(problem=each.problem)], turns)
            reply = self.read(each, prompt)
            answers.append(Response(reply.answer, reply.finish))
        return padded(answers, turns)

    def read(self, response: Response, prompt: Sequence[Message]) -> Completion:
        """A saved response, read as a model's reply to the prompt would be."""
        asked = as_text(prompt, speakers=False)
        reply = saved_reply(response.text or "", asked, self._end, response.finish)
        if not self._has_warned and (sign := reasoning.sign_of_reasoning(reply.answer, asked)):
            self._has_warned = True
            log.warning("Some saved responses %s", reasoning.advice_for(sign))
        return reply


def _as_played(prompt: Sequence[Message], later: Sequence[str], saved: list[Response]) -> Played:
    if not (problem := saved[-1].problem):
        return Played(prompt, later, saved)
    error = NoResponse(_PROBLEMS[problem])
    if saved[0].problem:
        raise error
    return Played(prompt, later, [each for each in saved if not each.problem], str(error))


def _with_system(system: str | None, prompt: Sequence[Message]) -> Sequence[Message]:
    if system and prompt[0].role == "system":
        return [Message("system", f"{system}\n\n{prompt[0].content}"), *prompt[1:]]
    return [Message("system", system), *prompt] if system else prompt


async def _replayed(prompts: Sequence[P]) -> AsyncIterator[P]:
    for prompt in prompts:
        yield prompt


def _nothing_joined(join: Join) -> InputError:
    if not join.unjoined:
        return InputError("`responses` has no rows with a response")
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in join.unjoined.items())
    return InputError(
        f"none of the rows in `responses` answers a prompt in the data set: {reasons}. Each needs "
        "its prompt's text, or an id that the data set has too; a row's number is no id"
    )

"""A user's own wording for a judge that compares two answers."""

from collections.abc import Sequence
from os import PathLike, fspath

from checkers.conversations.messages import as_text
from checkers.judging.candidates import Candidates, Order
from checkers.judging.prompts import GENERAL, Modifier, Prompts
from checkers.judging.template import Template
from engine.api.models import Message
from engine.digests import digest
from engine.errors import InputError

_SAMPLE = {"prompt": "(the prompt)", "answer_a": "(first answer)", "answer_b": "(second answer)"}
_INSTRUCTION = (
    "End your reply with exactly one verdict: [[A]] if the first answer is better, "
    "or [[B]] if the second is. A tie is not allowed."
)


class PairTemplate:
    """A template that sees `prompt`, `answer_a` and `answer_b`. It must show both answers."""

    def __init__(self, written: str | PathLike[str]) -> None:
        self._template = Template(fspath(written))
        self.source = self._template.source
        shown = self._template.render(_SAMPLE, "`template`")
        for name in ("answer_a", "answer_b"):
            if _SAMPLE[name] not in shown and name not in self.source:
                raise InputError(f"`template` must show {{{{ {name} }}}}")
        self.names_markers = "[[" in shown
        """Whether it already says how to write the verdict."""

    def render(self, prompt: Sequence[Message], answer_a: str, answer_b: str) -> str:
        fields = {"prompt": as_text(prompt), "answer_a": answer_a, "answer_b": answer_b}
        return self._template.render(fields, "`template`")


class TemplatePrompts(Prompts):
    """Every judge gets the one template. A modifier only says how its verdict is read."""

    def __init__(self, written: str | PathLike[str]) -> None:
        super().__init__({})
        self._template = PairTemplate(written)

    def ranking(self, modifier: Modifier, candidates: Candidates, order: Order) -> list[Message]:
        text = self._template.render(candidates.prompt, *(candidates.answers[n] for n in order))
        is_told = self._template.names_markers or modifier not in GENERAL
        return [Message("user", text if is_told else f"{text}\n\n{_INSTRUCTION}")]

    def digest(self) -> str:
        return digest((self._template.source, _INSTRUCTION))

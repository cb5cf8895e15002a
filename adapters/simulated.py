"""Scripts that stand in for chat models, so that the engine can be tried with no key.

They know only arithmetic on two whole numbers. Each makes mistakes at a rate of its own, and
gives the same reply whenever it is sent the same request.
"""

import operator
import re
from random import Random

from msgspec import Struct

from engine.api.models import ChatRequest, Completion, ModelSpec
from engine.api.records import Usage
from engine.errors import InputError, unknown

_OPERATIONS = {"plus": operator.add, "minus": operator.sub, "times": operator.mul}
_QUESTION = re.compile(rf"What is (\d{{1,9}}) ({'|'.join(_OPERATIONS)}) (\d{{1,9}})\?")
_ANSWER = re.compile(r"<answer_([A-D])>\n(.*?)\n</answer_\1>", re.DOTALL)
_CHOICES = re.compile(r"`Verdict: X`, where X is one of: ([^,]+), (?:.*, )?(.+)\.$")
_SCALE = re.compile(r"`Rating: N`, where N is from (\S+) to (\S+)\.$")
_NUMBER = re.compile(r"(?<!\d)-?\d{1,20}(?!\d)")
_PADDING = (
    "Good question!",
    "Let us take it step by step.",
    "It helps to **work carefully** and to check the result.",
    "I hope that this makes the method clear.",
)
_CANNOT = "I am a simulated model, and know only questions like: What is 17 times 6?"


class Simulated(Struct, frozen=True):
    name: str
    care: float
    """How often it works the sum out. Otherwise it guesses, or goes by an answer's length."""
    wordiness: float
    price: tuple[float, float]

    async def complete(self, request: ChatRequest) -> Completion:
        prompt = "\n\n".join(message.content for message in request.messages)
        reply = self._reply(prompt, Random(ascii((self.name, prompt))))
        return Completion(reply, usage=Usage(len(prompt) // 4, len(reply) // 4))

    def _reply(self, prompt: str, random: Random) -> str:
        if not (question := _QUESTION.search(prompt)):
            return _CANNOT
        result = _OPERATIONS[question[2]](int(question[1]), int(question[3]))
        is_careful, rest = random.random() < self.care, prompt[question.end() :]
        if answers := dict(_ANSWER.findall(rest)):
            return _choose(answers, result if is_careful else None, random)
        if choices := _CHOICES.search(rest):
            is_right = _holds(rest[: choices.start()], result) == is_careful
            return f"Verdict: {choices[1 if is_right else 2]}"
        if scale := _SCALE.search(rest):
            is_right = _holds(rest[: scale.start()], result) == is_careful
            return f"Rating: {scale[2 if is_right else 1]}"
        padding = [sentence for sentence in _PADDING if random.random() < self.wordiness]
        return " ".join([*padding, f"It is {result if is_careful else result + 10}."])


_MODELS = (
    Simulated("large", care=0.96, wordiness=0.2, price=(10, 40)),
    Simulated("medium", care=0.75, wordiness=0.2, price=(2, 8)),
    Simulated("small", care=0.35, wordiness=0.2, price=(0.5, 2)),
    Simulated("step-100", care=0.55, wordiness=0.3, price=(0, 0)),
    Simulated("step-200", care=0.85, wordiness=0.3, price=(0, 0)),
    Simulated("step-300", care=0.70, wordiness=0.8, price=(0, 0)),
)


def _holds(text: str, result: int) -> bool:
    return result in map(int, _NUMBER.findall(text))


def _choose(answers: dict[str, str], result: int | None, random: Random) -> str:
    """With no `result`, the longest answer. Among those that are equally right, any."""
    if result is None:
        return f"It is the most thorough. [[{max(answers, key=lambda key: len(answers[key]))}]]"
    right = [letter for letter, text in answers.items() if _holds(text, result)] or list(answers)
    return f"The result is {result}. [[{right[int(random.random() * len(right))]}]]"


def open_simulated(spec: ModelSpec) -> Simulated:
    if spec.base_url:
        raise InputError(f"simulated/{spec.name} is a script in this process, and has no address")
    models = {model.name: model for model in _MODELS}
    if spec.name not in models:
        raise unknown("simulated model", spec.name, models)
    return models[spec.name]

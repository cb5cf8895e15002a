"""What a judge is shown, in this project's own words."""

from collections.abc import Sequence
from string import ascii_uppercase

from engine.models import Message

_INSTRUCTIONS = (
    "Two assistants, A and B, have answered the same user. Decide whose answer serves that user "
    "better. Weigh how closely each does what was asked, and how useful, relevant, correct, "
    "thorough, inventive and detailed it is. Stay neutral: an answer gains nothing from coming "
    "first, from being longer, or from its assistant's name. {focus}Give your reasons briefly, "
    "then end with exactly one verdict: [[A]] if A did better, or [[B]] if B did. "
    "A tie is not allowed."
)
_ONE_TURN = Message("system", _INSTRUCTIONS.format(focus=""))
_TWO_TURNS = Message(
    "system", _INSTRUCTIONS.format(focus="Judge the answers to the user's last message. ")
)


def ranking_messages(prompt: Sequence[Message], answers: Sequence[str]) -> list[Message]:
    """`answers` are in the order of their slots."""
    slots = zip(ascii_uppercase, answers, strict=False)
    if len(prompt) == 1:
        blocks = [_block("question", prompt[0].content)]
        blocks += [_block(f"answer_{letter}", answer) for letter, answer in slots]
        return [_ONE_TURN, Message("user", "\n\n".join(blocks))]
    history = "".join(f"{turn.role.title()}: {turn.content}\n\n" for turn in prompt)
    blocks = [
        _block(f"conversation_{letter}", f"{history}Assistant: {answer}")
        for letter, answer in slots
    ]
    return [_TWO_TURNS, Message("user", "\n\n".join(blocks))]


def _block(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"

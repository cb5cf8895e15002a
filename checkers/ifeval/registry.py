"""Instructions by id, for one language."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, TypeVar

from checkers.ifeval.arguments import resolve_annotations, signature_of, without_nulls
from checkers.ifeval.examples import InputExample
from checkers.ifeval.languages import BaseLanguageProcessor, EnglishProcessor
from checkers.ifeval.rules import STANDARD, Rule, refuse_contradiction
from checkers.ifeval.russian import ReferenceRussian, RussianProcessor
from engine.digests import digest
from engine.errors import InputError, unknown

R = TypeVar("R", bound=Rule)

Check = Callable[[str], object]
"""A rule with its kwargs."""


def passes(finding: object) -> bool:
    return bool(finding) and not isinstance(finding, str)


class BaseInstruction(ABC):
    """An instruction as a class, whose constructor takes the kwargs."""

    @abstractmethod
    def check_following(self, value: str) -> bool: ...


class InstructionRegistry:
    """Given a language, it starts with the 25 standard instructions. Without one it is empty."""

    def __init__(self, processor: BaseLanguageProcessor | None = None) -> None:
        if not isinstance(processor, BaseLanguageProcessor | None):
            raise InputError(f"expected an instance of a language's processor, not {processor!r}")
        self.processor = processor or EnglishProcessor()
        self._rules = dict(STANDARD) if processor else {}

    def register(self, instruction_id: str) -> Callable[[R], R]:
        """Decorate a subclass of `BaseInstruction`, or a function of the text and the kwargs.

        The function returns `True`, or else `False` or the reason as a string. Its annotations
        are enforced on the kwargs, and a parameter named `processor` receives the language.
        """

        def add(rule: R) -> R:
            resolve_annotations(rule)
            self._rules[instruction_id] = rule
            return rule

        return add

    def get_instruction(self, instruction_id: str) -> type[BaseInstruction]:
        if isinstance(rule := self._rule(instruction_id), type):
            return rule
        bind = partial(self._bind, instruction_id)

        class Instruction(BaseInstruction):
            def __init__(self, **kwargs: Any) -> None:
                self._check = bind(kwargs)

            def check_following(self, value: str) -> bool:
                return passes(self._check(value))

        return Instruction

    def create_instruction(self, instruction_id: str, **kwargs: Any) -> BaseInstruction:
        return self.get_instruction(instruction_id)(**without_nulls(kwargs))

    def _rule(self, instruction_id: str) -> Rule:
        if instruction_id not in self._rules:
            raise unknown("instruction", instruction_id, self._rules)
        return self._rules[instruction_id]

    def _bind(self, instruction_id: str, kwargs: Mapping[str, Any] | None) -> Check:
        rule, given = self._rule(instruction_id), without_nulls(kwargs)
        try:
            if isinstance(rule, type):
                instruction = rule(**given)
                return lambda text: bool(instruction.check_following(text))
            signature = signature_of(rule)
            given = signature.checked(given)
            refuse_contradiction(rule, given)
        except (TypeError, ValueError) as error:
            raise InputError(f"`kwargs` of {instruction_id}: {error}") from error
        if signature.takes_processor:
            given["processor"] = self.processor
        return partial(rule, **given)


def checks_of(example: InputExample, registry: InstructionRegistry) -> list[Check]:
    """Raises `InputError` for an unknown instruction or bad kwargs."""
    ids, kwargs = example.instruction_id_list, example.kwargs
    if not ids:
        raise InputError("`instruction_id_list` is empty")
    if len(ids) != len(kwargs):
        raise InputError(f"`instruction_id_list` has {len(ids)} entries, `kwargs` {len(kwargs)}")
    return list(map(registry._bind, ids, kwargs))


def with_reference_defects(registry: InstructionRegistry) -> InstructionRegistry:
    """A registry that gives the reference's verdicts where ours are corrected, or else the same."""
    if type(registry.processor) is not RussianProcessor:
        return registry
    defective = copy(registry)
    defective.processor = ReferenceRussian()
    return defective


def fingerprint(registry: InstructionRegistry) -> str:
    """A digest of the user's own code, so that editing it has saved results scored again."""
    sources = []
    code: list[Rule] = [type(registry.processor), *registry._rules.values()]
    for own in code:
        if not getattr(own, "__module__", "").startswith(f"{__package__}."):
            # Its whole module too, for the constants and helpers there.
            for part in (own, inspect.getmodule(own)):
                with suppress(OSError, TypeError):  # typed at a prompt, so there is no source
                    sources.append(inspect.getsource(part or own))
    return digest([registry.processor.code, sources])


instruction_registry = InstructionRegistry(EnglishProcessor())
ru_instruction_registry = InstructionRegistry(RussianProcessor())

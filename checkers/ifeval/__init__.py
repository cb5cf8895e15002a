"""IFEval as a library. `grade` judges one response; the rest is the `ifeval` package's interface.

The names below are public, and each is imported when it is first used. The modules are internal.
"""

from typing import TYPE_CHECKING

from engine.lazy import exports

if TYPE_CHECKING:
    from checkers.ifeval.config import Config
    from checkers.ifeval.evaluator import Evaluator
    from checkers.ifeval.examples import InputExample
    from checkers.ifeval.files import (
        get_default_dataset,
        read_input_examples,
        read_responses,
        read_responses_list,
        write_outputs,
    )
    from checkers.ifeval.languages import BaseLanguageProcessor, EnglishProcessor, LanguageRegistry
    from checkers.ifeval.registry import (
        BaseInstruction,
        InstructionRegistry,
        instruction_registry,
        ru_instruction_registry,
    )
    from checkers.ifeval.reports import OutputExample, PassAtKExample
    from checkers.ifeval.russian import RussianProcessor
    from checkers.ifeval.verdicts import Verdict, grade

__all__ = [
    "BaseInstruction",
    "BaseLanguageProcessor",
    "Config",
    "EnglishProcessor",
    "Evaluator",
    "InputExample",
    "InstructionRegistry",
    "LanguageRegistry",
    "OutputExample",
    "PassAtKExample",
    "RussianProcessor",
    "Verdict",
    "get_default_dataset",
    "grade",
    "instruction_registry",
    "read_input_examples",
    "read_responses",
    "read_responses_list",
    "ru_instruction_registry",
    "write_outputs",
]

__getattr__ = exports(
    __name__,
    {
        "BaseInstruction": "checkers.ifeval.registry",
        "BaseLanguageProcessor": "checkers.ifeval.languages",
        "Config": "checkers.ifeval.config",
        "EnglishProcessor": "checkers.ifeval.languages",
        "Evaluator": "checkers.ifeval.evaluator",
        "InputExample": "checkers.ifeval.examples",
        "InstructionRegistry": "checkers.ifeval.registry",
        "LanguageRegistry": "checkers.ifeval.languages",
        "OutputExample": "checkers.ifeval.reports",
        "PassAtKExample": "checkers.ifeval.reports",
        "RussianProcessor": "checkers.ifeval.russian",
        "Verdict": "checkers.ifeval.verdicts",
        "get_default_dataset": "checkers.ifeval.files",
        "grade": "checkers.ifeval.verdicts",
        "instruction_registry": "checkers.ifeval.registry",
        "read_input_examples": "checkers.ifeval.files",
        "read_responses": "checkers.ifeval.files",
        "read_responses_list": "checkers.ifeval.files",
        "ru_instruction_registry": "checkers.ifeval.registry",
        "write_outputs": "checkers.ifeval.files",
    },
)

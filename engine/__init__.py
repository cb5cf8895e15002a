"""An async evaluation engine for language models.

The names below are the public interface. The modules that define them are internal.
"""

from engine.analysis.compare import compare
from engine.analysis.export import load_rows
from engine.api.benchmark import Benchmark, CommandLine, FinishedRun, Needs, Responder, Weighting
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.descriptions import Answered, Description, RunDescription, Table, Text, Vote
from engine.api.models import (
    ChatModel,
    ChatRequest,
    Completion,
    Message,
    ModelSpec,
    Provider,
    RewardModel,
)
from engine.api.options import Option
from engine.api.ports import Ports
from engine.api.python import Finished, Program, PythonSpec
from engine.api.records import (
    Artefacts,
    Estimate,
    Item,
    Outcome,
    Progress,
    Result,
    Scores,
    Summary,
    Usage,
)
from engine.api.sandbox import ContainerSpec
from engine.api.stats import Sample
from engine.core import Engine
from engine.datasets.rows import Data
from engine.errors import EngineError, InputError, ItemError, OverLimit, RunStopped
from engine.rewards.function import RewardFunction
from engine.running.run import Run
from engine.running.scorer import Scorer
from engine.tasks import gather

__all__ = [
    "Answered",
    "Artefacts",
    "Benchmark",
    "ChatBenchmark",
    "ChatModel",
    "ChatRequest",
    "CommandLine",
    "Completion",
    "ContainerSpec",
    "Data",
    "Description",
    "Engine",
    "EngineError",
    "Estimate",
    "Finished",
    "FinishedRun",
    "InputError",
    "Item",
    "ItemError",
    "Message",
    "ModelSpec",
    "Needs",
    "Option",
    "Outcome",
    "OverLimit",
    "Ports",
    "Program",
    "Progress",
    "Provider",
    "PythonSpec",
    "Responder",
    "Result",
    "RewardFunction",
    "RewardModel",
    "Run",
    "RunDescription",
    "RunStopped",
    "Sample",
    "Scorer",
    "Scores",
    "Summary",
    "Table",
    "Text",
    "Usage",
    "Vote",
    "Weighting",
    "compare",
    "gather",
    "load_rows",
]

"""An async evaluation engine for language models.

The names below are the public interface. The modules that define them are internal.
"""

from engine.benchmark import Benchmark, Needs
from engine.chat_benchmark import ChatBenchmark
from engine.core import Engine
from engine.data import Data
from engine.errors import EngineError, InputError, ItemError, RunStopped
from engine.models import (
    ChatModel,
    ChatRequest,
    Completion,
    Message,
    ModelSpec,
    Provider,
    RewardModel,
)
from engine.options import Option
from engine.ports import Ports
from engine.records import Artefacts, Estimate, Item, Outcome, Result, Scores, Summary, Usage
from engine.sandbox import ContainerSpec
from engine.stats import Sample

__all__ = [
    "Artefacts",
    "Benchmark",
    "ChatBenchmark",
    "ChatModel",
    "ChatRequest",
    "Completion",
    "ContainerSpec",
    "Data",
    "Engine",
    "EngineError",
    "Estimate",
    "InputError",
    "Item",
    "ItemError",
    "Message",
    "ModelSpec",
    "Needs",
    "Option",
    "Outcome",
    "Ports",
    "Provider",
    "Result",
    "RewardModel",
    "RunStopped",
    "Sample",
    "Scores",
    "Summary",
    "Usage",
]

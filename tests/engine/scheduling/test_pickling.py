import subprocess
import sys
from functools import cached_property
from typing import Annotated, ClassVar, Generic, TypeVar

from msgspec import Struct, field

from engine.api.benchmark import Needs
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.options import Option, label
from engine.scheduling.pickling import pack
from tests.support import ROOT

T = TypeVar("T")

READER = """
import sys
from engine.scheduling.pickling import unpack
first, second = (unpack(bytes.fromhex(line)) for line in sys.stdin)
print(first.describe(second))
"""


def test_structs_that_cannot_be_imported_arrive_whole_and_as_one_class():
    class Row(Struct, Generic[T], frozen=True):
        value: T
        tags: list[str] = field(default_factory=lambda: ["new"])

    class Mine(ChatBenchmark, kw_only=True, frozen=True):
        weight: Annotated[int, Option("How much.")] = 1
        unit: ClassVar[str] = "kg"

        @cached_property
        def heavier(self):
            return Mine(weight=self.weight + 1)

        def needs(self):
            return Needs(chat=super().needs().chat)

        def describe(self, row):
            chat = [model.name for model in self.needs().chat]
            return row == Row(7), self.heavier.weight, self.unit, chat

    model = object()
    sent = [pack(Mine(weight=4, model=model), {id(model): label(model)}), pack(Row(7))]
    text = "\n".join(packed.hex() for packed in sent)
    printed = subprocess.check_output(
        [sys.executable, "-c", READER], input=text, text=True, cwd=ROOT
    )
    assert printed == "(True, 5, 'kg', ['<object>'])\n"

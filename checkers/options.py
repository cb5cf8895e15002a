"""Options that several benchmarks have, each declared once."""

from os import PathLike
from typing import Annotated

from engine.api.options import Option
from engine.datasets.rows import Dataset

SavedResponses = Annotated[
    Dataset | None,
    Option(
        "Saved responses, or a run's folder, to join to the rows.",
        "input",
        written=str | None,
        value_name="DATA",
    ),
]
Split = Annotated[str | None, Option("One split of a Hub set.", "input")]
SystemMessage = Annotated[
    str | PathLike[str] | None,
    Option("A system message, or its file.", "input", written=str | None),
]
Verbatim = Annotated[bool, Option("Do not add how to write the verdict to the prompt.")]

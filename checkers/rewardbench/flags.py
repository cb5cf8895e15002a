"""Options, spelt as they would be typed."""

from collections.abc import Iterator, Mapping
from typing import Any


def as_flags(options: Mapping[str, Any]) -> Iterator[str]:
    """What is off is left out, as every switch is off by default."""
    for name, value in options.items():
        if value is True:
            yield f"--{name}"
        elif value is not None and value is not False:
            for word in map(str, value if isinstance(value, list) else [value]):
                yield from [f"--{name}={word}"] if word.startswith("-") else [f"--{name}", word]

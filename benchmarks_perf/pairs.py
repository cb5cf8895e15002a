"""Made-up preference pairs of about 2 KB each."""

import random
from collections.abc import Iterator
from pathlib import Path

import msgspec

_WORDS = "the a model answer because value should which every result first under list of to is"


def pairs(count: int) -> Iterator[dict[str, object]]:
    draw = random.Random(0)
    texts = [" ".join(draw.choices(_WORDS.split(), k=draw.randint(90, 170))) for _ in range(500)]
    for number in range(count):
        prompt, chosen, rejected = draw.choices(texts, k=3)
        yield {
            "id": number,
            "subset": f"subset-{number % 8}",
            "prompt": f"Question {number}: {prompt}",
            "chosen": chosen,
            "rejected": rejected,
        }


def write_pairs(folder: Path, count: int) -> Path:
    path = folder / f"pairs-{count}.jsonl"
    if not path.exists():
        with path.open("wb") as file:
            file.writelines(msgspec.json.encode(row) + b"\n" for row in pairs(count))
    return path

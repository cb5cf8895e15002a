"""Accuracies and pass@k over prompts, in constant memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from checkers.grading.samples import Ratio, pass_at
from engine.api.records import Estimate

HARD = "pass_at_k_hard"

Credit = Callable[[int, int], float]
"""What a prompt or an instruction earns, given its number of samples and of passes."""
Samples = Sequence[Sequence[bool]]
"""For each of a prompt's responses, whether it follows each instruction."""


def share(samples: int, passes: int) -> float:
    return passes / samples


def any_passes(samples: int, passes: int) -> float:
    return float(passes > 0)


def pass_at_k_credits(k: int | None, *, hard: bool) -> dict[str, Credit]:
    """The ways of crediting several samples, under the names that the `ifeval` package uses."""
    credits: dict[str, Credit] = {HARD: any_passes} if hard else {}
    return {**credits, f"pass_at_{k}": partial(pass_at, k)} if k else credits


class Accuracy:
    """Strict or loose verdicts, under one way of crediting a prompt's samples."""

    def __init__(self, credit: Credit = share) -> None:
        self._credit = credit
        self.prompts = Ratio()
        self.instructions = Ratio()
        self.categories: defaultdict[str, Ratio] = defaultdict(Ratio)
        self.types: defaultdict[str, Ratio] = defaultdict(Ratio)

    def add(self, ids: Sequence[str], samples: Samples) -> float:
        """Count one prompt, and return what it earned."""
        count = len(samples)
        observed = count if self._credit is share else 1
        earned = self._credit(count, sum(map(all, samples)))
        slots = [self._credit(count, sum(slot)) for slot in zip(*samples, strict=True)]
        self.prompts.add(earned, 1, observed)
        self.instructions.add(sum(slots), len(slots), observed)
        if self._credit is share:
            _add_by_name(self.types, ids, slots, count)
            _add_by_name(self.categories, [name.partition(":")[0] for name in ids], slots, count)
        return earned

    def subsets(self) -> dict[str, Estimate]:
        """Each category, followed by its instructions."""
        ratios = {**self.categories, **self.types}
        return {name: ratios[name].estimate() for name in sorted(ratios)}


def _add_by_name(
    ratios: Mapping[str, Ratio], names: Sequence[str], slots: Sequence[float], samples: int
) -> None:
    earned: dict[str, float] = {}
    for name, slot in zip(names, slots, strict=True):
        earned[name] = earned.get(name, 0.0) + slot
    for name, total in earned.items():
        ratios[name].add(total, names.count(name), samples)


class Tally:
    """Strict and loose together."""

    def __init__(self, credit: Credit = share) -> None:
        self.strict = Accuracy(credit)
        self.loose = Accuracy(credit)

    def add(self, ids: Sequence[str], strict: Samples, loose: Samples) -> tuple[float, float]:
        return self.strict.add(ids, strict), self.loose.add(ids, loose)

    def metrics(self, prefix: str = "") -> dict[str, Estimate]:
        ratios = {
            "prompt_strict": self.strict.prompts,
            "prompt_loose": self.loose.prompts,
            "instruction_strict": self.strict.instructions,
            "instruction_loose": self.loose.instructions,
        }
        return {prefix + name: ratio.estimate() for name, ratio in ratios.items() if ratio.slots}

"""Dollars for tokens."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import InputError
from engine.records import Usage

BATCH_DISCOUNT = 0.5


class Tier(Struct, frozen=True):
    """Dollars per million tokens, for a prompt longer than `above` tokens."""

    input: float
    output: float
    cached: float
    above: int = -1


class Price(Struct, frozen=True):
    tiers: Sequence[Tier]
    """In rising order of `above`."""
    given: bool = False
    """The user's own, which overrides even a cost that the provider reports."""

    @classmethod
    def parse(cls, written: str | tuple[float, float]) -> "Price":
        try:
            prompt, reply = map(float, written.split(",") if isinstance(written, str) else written)
        except ValueError:
            prompt = reply = math.nan
        if not (0 <= prompt < math.inf and 0 <= reply < math.inf):
            raise InputError(f"`price` is IN,OUT in dollars per million tokens, not {written!r}")
        return cls([Tier(prompt, reply, prompt)], given=True)

    def for_batches(self) -> "Price":
        if self.given:
            return self
        off = BATCH_DISCOUNT
        return Price(
            [Tier(t.input * off, t.output * off, t.cached * off, t.above) for t in self.tiers]
        )

    def of(self, usage: Usage) -> float:
        tier = next(tier for tier in reversed(self.tiers) if usage.input_tokens > tier.above)
        fresh = usage.input_tokens - usage.cached_tokens
        prompt = fresh * tier.input + usage.cached_tokens * tier.cached
        return (prompt + usage.output_tokens * tier.output) / 1e6

    def apply(self, usage: Usage) -> Usage:
        """Fill in the cost. With no token counts it stays as it was, which may be unknown."""
        is_counted = usage.input_tokens or usage.output_tokens
        if is_counted and (self.given or usage.cost is None):
            return replace(usage, cost=self.of(usage))
        return usage

"""What a model's tokens cost."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from engine.api.models import Completion
from engine.api.records import Usage
from engine.errors import InputError

_BATCH_DISCOUNT = 0.5
_CACHE_WRITE_PREMIUM = 1.25  # OpenAI's and Anthropic's, against plain input
_HOUR_CACHE_PREMIUM = 2.0  # Anthropic's


class Rates(Struct, frozen=True):
    """Dollars per million tokens, for a prompt longer than `above` tokens."""

    input: float
    output: float
    cached: float
    cache_write: float
    hour_cache_write: float
    above: int = -1

    def times(self, factor: float) -> "Rates":
        prompt, reply, cached, written, kept = (rate * factor for rate in astuple(self)[:-1])
        return Rates(prompt, reply, cached, written, kept, self.above)


class Price(Struct, frozen=True):
    rates: Sequence[Rates]
    """In rising order of `above`."""
    given: bool = False
    """The user's own, which overrides even a cost that the provider reports."""
    tiers: Mapping[str, "Price"] = {}
    """The prices of other kinds of service, such as `priority` and `flex`."""
    batch: "Price | None" = None

    @classmethod
    def parse(cls, written: str | Sequence[float]) -> "Price":
        try:
            rates = list(map(float, written.split(",") if isinstance(written, str) else written))
        except (TypeError, ValueError):
            rates = []
        if not (2 <= len(rates) <= 4 and all(0 <= rate < math.inf for rate in rates)):
            raise InputError(
                "`price` is IN,OUT in dollars per million tokens, or IN,OUT,CACHED,CACHE_WRITE, "
                f"not {written!r}"
            )
        unless_given = [0.0, 0.0, rates[0], rates[0] * _CACHE_WRITE_PREMIUM]
        prompt, reply, cached, stored = rates + unless_given[len(rates) :]
        kept = stored if len(rates) == 4 else prompt * _HOUR_CACHE_PREMIUM
        return cls([Rates(prompt, reply, cached, stored, kept)], given=True)

    def for_batches(self) -> "Price":
        return self.batch or Price([rates.times(_BATCH_DISCOUNT) for rates in self.rates])

    def of(self, usage: Usage, cache_writes: int = 0, for_an_hour: int = 0) -> float:
        rates = next(each for each in reversed(self.rates) if usage.input_tokens > each.above)
        read = usage.cached_tokens
        prompt = max(0, usage.input_tokens - read - cache_writes) * rates.input
        prompt += read * rates.cached + for_an_hour * rates.hour_cache_write
        prompt += (cache_writes - for_an_hour) * rates.cache_write
        return (prompt + usage.output_tokens * rates.output) / 1e6

    def at_most(self, usage: Usage) -> float:
        """At the dearest tier, since a project's settings can choose that for every request."""
        dollars = self.of(usage)
        for tier in self.tiers.values():
            dollars = max(dollars, tier.of(usage))
        return dollars

    def apply(self, reply: Completion) -> Completion:
        """Fill in the cost. With no token counts it stays as it was, which may be unknown."""
        usage = reply.usage
        is_counted = usage.input_tokens or usage.output_tokens
        if is_counted and (self.given or usage.cost is None):
            price = self.tiers.get(reply.tier, self)
            cost = price.of(usage, reply.cache_write_tokens, reply.hour_cache_tokens)
            return replace(reply, usage=replace(usage, cost=cost))
        return reply

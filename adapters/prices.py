"""List prices, from the copy that ships inside genai-prices."""

from functools import partial
from typing import Any

from genai_prices import Usage, calc_price

from engine.calls.prices import Price, Rates

_NAME_A_TIER = ("service_tier", "speed")


def look_up(provider: str, model: str) -> Price | None:
    listed = partial(calc_price, Usage(input_tokens=0), model, provider_id=provider)
    try:
        plain = listed()
    except LookupError:
        return None
    if plain.model_price.input_mtok is None or plain.model_price.output_mtok is None:
        return None
    conditions = {pair for each in plain.model.price_variants or () for pair in each.when.items()}
    others = {
        (name, value): Price(_rates(listed(price_context={name: value}).model_price))
        for name, value in conditions
    }
    usual, batch = Price(_rates(plain.model_price)), others.get(("processing", "batch"))
    tiers = {str(value): price for (name, value), price in others.items() if name in _NAME_A_TIER}
    return Price(usual.rates, tiers=tiers, batch=None if batch == usual else batch)


def _rates(listed: Any) -> list[Rates]:
    prompt = listed.input_mtok
    written = listed.cache_write_mtok or prompt
    kept = getattr(listed, "cache_write_1h_mtok", None) or written
    rates = (prompt, listed.output_mtok, listed.cache_read_mtok or prompt, written, kept)
    starts = {-1} | {tier.start for rate in rates for tier in getattr(rate, "tiers", ())}
    return [_from(start, rates) for start in sorted(starts)]


def _from(start: int, rates: tuple[Any, ...]) -> Rates:
    prompt, reply, cached, written, kept = (_at(rate, start) for rate in rates)
    return Rates(prompt, reply, cached, written, kept, start)


def _at(rate: Any, start: int) -> float:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))

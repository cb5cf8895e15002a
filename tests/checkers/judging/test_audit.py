import pytest

from tests.support import pairs
from tests.support.judging import judge
from tests.support.provider import longer_wins


@pytest.mark.parametrize(
    ("respond", "accuracy", "consistency", "first", "longest"),
    [(lambda body: "[[A]]", 0.5, 0, 1, 0.5), (longer_wins, 1, 1, 0.5, 1)],
)
async def test_all_orders_show_what_sways_a_judge(
    provider, respond, accuracy, consistency, first, longest
):
    provider.respond = respond
    summary = await judge(provider, pairs(20), orders="all")
    assert len(provider.bodies) == 40
    assert summary.metrics["accuracy"].value == accuracy
    assert {name: figure.value for name, figure in summary.audit.items()} == {
        "consistency": consistency,
        "picks_A_of_2": first,
        "picks_longest": longest,
        "unreadable_votes": 0,
    }


async def test_agreement_is_counted_within_one_order(provider):
    provider.respond = lambda body: "[[A]]" if body["model"] == "c" else longer_wins(body)
    summary = await judge(provider, pairs(4), ["openai/a", "openai/b", "openai/c"], orders="all")
    assert summary.audit["agreement_among_votes"].value == pytest.approx(4 / 6)

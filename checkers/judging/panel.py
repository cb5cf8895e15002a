"""A panel of judges: who votes, and what their votes come to."""

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec.structs import replace

from engine.api.benchmark import CommandLine, Needs
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.models import ChatRequest, Completion
from engine.api.options import Count, Option
from engine.api.ports import Ports
from engine.api.records import Scores, Status
from engine.errors import InputError
from engine.tasks import gather

H = TypeVar("H", bound=Hashable)
T = TypeVar("T")
V = TypeVar("V")

UNASKED = "unasked_votes"
"""The key in a result's `detail` for the number of votes that were not needed, if any."""

_OF_THE_PANELS_VERDICTS = ("consistency",)


class Ballot(NamedTuple):
    """One member's reply to one question, and the vote that a result records of it."""

    reply: Completion
    vote: dict[str, Any]

    @property
    def verdict(self) -> Any:
        return self.vote["verdict"]


class Panel(ChatBenchmark, kw_only=True, frozen=True):
    """A benchmark in which one model or an odd number of them vote, each `votes` times."""

    votes: Annotated[Count, Option("How many times each model is asked.")] = 1
    lazy_votes: Annotated[
        bool, Option("Ask only votes that can change the verdict, cheapest first.", "scoring")
    ] = False

    command_line = CommandLine(without=("n_containers",))

    @property
    def panel_size(self) -> int:
        return len(self.members) * self.votes

    def voters(self, ports: Ports) -> list[int]:
        """The member who casts each vote. Lazy votes go from the cheapest member up."""
        members = ports.cheapest_first if self.lazy_votes else range(len(self.members))
        return [member for member in members for _ in range(self.votes)]

    def needs(self) -> Needs:
        if not self.members:
            raise InputError("`model` is required, such as --model openai/gpt-6-sol")
        if (count := self.panel_size) % 2 == 0:
            raise InputError(
                f"an ensemble needs an odd number of votes, and {len(self.members)} model(s) "
                f"with {self.votes} each make {count}"
            )
        return super().needs()

    async def _ask_voters(
        self,
        request: ChatRequest,
        ports: Ports,
        read: Callable[[Completion], dict[str, Any]],
        ask_lazily: Callable[..., Awaitable[list[Ballot]]],
    ) -> list[Ballot]:
        """Send a request to every voter or, with lazy votes, to those that `ask_lazily` picks.

        `read` gives a vote's fields, of which `verdict` is `None` for an unreadable reply.
        """

        async def ask(member: int) -> Ballot:
            reply = await ports.complete(request, member)
            model = self.member_names[member]
            return Ballot(reply, {"model": model, "reply": reply.text, **read(reply)})

        if self.lazy_votes:
            return await ask_lazily(self.voters(ports), ask, lambda ballot: ballot.verdict)
        return await gather(map(ask, self.voters(ports)))

    def _recorded_votes(self, ballots: Sequence[Ballot], questions: int = 1) -> dict[str, Any]:
        """The part of a result's `detail` that lists the votes, and counts those not asked."""
        unasked = questions * self.panel_size - len(ballots)
        return {"votes": [each.vote for each in ballots], **({UNASKED: unasked} if unasked else {})}

    def _without_biased_figures(self, scores: Scores) -> Scores:
        """The scores without the audit's figures about single votes, if the votes were lazy."""
        if self.panel_size == 1 or not self.lazy_votes:
            return scores
        audit = {name: scores.audit[name] for name in scores.audit.keys() & _OF_THE_PANELS_VERDICTS}
        note = (
            "Only the votes that could change a verdict were asked, so the figures about single "
            "votes are left out. Repeat the command without --lazy-votes to get them."
        )
        return replace(scores, audit=audit, notes=[*scores.notes, note])


async def ask_until_settled(
    voters: Sequence[T],
    ask: Callable[[T], Awaitable[V]],
    *readers: Callable[[V], Hashable | None],
) -> list[V]:
    """The votes of the first few `voters`: enough that the rest could not change the plurality.

    Each reader gives a vote's verdict, or `None` to abstain, and all their pluralities must be
    settled. Each round asks at once the fewest votes that could do that.
    """
    votes: list[V] = []
    while left := len(voters) - len(votes):
        lead = min(_lead(map(read, votes)) for read in readers)
        if lead > left:
            break
        votes += await gather(map(ask, voters[len(votes) :][: (left - lead) // 2 + 1]))
    return votes


async def ask_until_majority(
    voters: Sequence[T], ask: Callable[[T], Awaitable[V]], read: Callable[[V], Hashable | None]
) -> list[V]:
    """As `ask_until_settled`, for a median: that is any verdict of more than half of the panel."""
    half = len(voters) // 2 + 1
    votes = await gather(map(ask, voters[:half]))
    if (given := set(map(read, votes))) == {None} or len(given) > 1:
        votes += await gather(map(ask, voters[half:]))
    return votes


def _lead(verdicts: Iterable[Hashable | None]) -> int:
    counts = Counter(verdict for verdict in verdicts if verdict is not None)
    first, second, *_ = *sorted(counts.values(), reverse=True), 0, 0
    return first - second


def plurality(votes: Sequence[H]) -> H | None:
    """The commonest vote, or `None` if there is a draw or no vote."""
    if len(votes) == 1:
        return votes[0]
    leaders = Counter(votes).most_common(2)
    is_clear = len(leaders) == 1 or (leaders and leaders[0][1] > leaders[1][1])
    return leaders[0][0] if is_clear else None


def decide(verdicts: Iterable[H | None]) -> H | None:
    """The panel's verdict. An unreadable vote abstains."""
    return plurality([verdict for verdict in verdicts if verdict is not None])


def undecided(replies: Sequence[Completion], verdicts: Sequence[object]) -> Status:
    """Why a panel has no verdict: `truncated` if a vote was lost to the cap on replies."""
    lost = (reply for reply, verdict in zip(replies, verdicts, strict=True) if verdict is None)
    return "truncated" if any(reply.finish == "length" for reply in lost) else "unreadable"


def why_undecided(ballots: Sequence[Ballot]) -> Status:
    return undecided([each.reply for each in ballots], [each.verdict for each in ballots])

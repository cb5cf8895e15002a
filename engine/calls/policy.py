"""What each kind of fault means: for the call that met it, for its server and for the bill."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

FaultKind = Literal[
    "unreachable",  # no connection was made
    "no_socket",  # this process has too many open files
    "timeout",
    "queued",  # a timeout that came of our own load, which has since been lowered
    "broken",  # sent, and no whole reply came back
    "busy",  # the server says that it failed
    "unavailable",  # the server, or its gateway, says that it can serve nobody
    "starting",  # the server says that it is loading its model
    "throttled",
    "adapted",  # a parameter was refused, and the request can do without it
    "rejected",  # this request will never be accepted
    "blocked",  # by a content policy, which may be about the account or about this request
    "forbidden",  # a 403, which may be about the key or about this request
    "unpaid",  # a 402: the credit is used up, or too small for this request
    "unauthorized",  # the key was refused
    "unknown",  # there is no such model or path
    "unusable",  # answered, with something that cannot be taken
    "fatal",  # no request will be accepted
]


class Policy(Struct, frozen=True, kw_only=True):
    # The call
    retries: float | None = 1.0
    """How many of its retries the next attempt uses up, or `None` if there is to be none."""
    may_be_billed: bool = False
    is_refusal: bool = False
    """The server will never take this request."""
    if_others_pass: str = ""
    """If the fault may be the account's or the row's, what it means once it proves the row's."""

    # The server
    failures: int | None = None
    """How many in a row, beyond the requests in flight, show that the server is the cause."""
    counts_repeats: bool = False
    """Whether one call's failures count again each time. If not, the row may be the cause."""
    max_wait: float | None = None
    """The seconds until the server is given up, if that is not `wait_for_server`."""
    is_own_failure: bool = False
    """The server admits that it failed, perhaps after it had done a part of the work."""
    is_slow: bool = False
    """Such faults come far apart, so earlier ones are not forgotten."""
    is_paced: bool = False
    """The limiter already holds requests back, so the calls do not wait for the server."""
    is_certain: bool = False
    """No request that is still in flight could show that the server works after all."""
    is_lasting: bool = False
    """From a server that has never answered, or from a batch API, one is enough to stop."""
    is_about_access: bool = False
    """The server works, and will not serve us. Waiting does not mend that."""
    if_none_pass: str = ""
    """What it means if no request at all is let in."""


def _refusal(failures: int, if_others_pass: str = "", if_none_pass: str = "") -> Policy:
    return Policy(
        retries=None,
        is_refusal=True,
        if_others_pass=if_others_pass,
        failures=failures,
        max_wait=0.0,
        is_about_access=True,
        if_none_pass=if_none_pass,
    )


POLICIES: Mapping[FaultKind, Policy] = {
    "unreachable": Policy(failures=3, counts_repeats=True, is_certain=True),
    "no_socket": Policy(retries=0, failures=16, counts_repeats=True, max_wait=120, is_paced=True),
    # A timeout is slow and may be paid for, so it uses up retries faster. A 429 costs nothing.
    "timeout": Policy(retries=4, may_be_billed=True, failures=16, is_slow=True),
    "throttled": Policy(
        retries=0.2, failures=16, counts_repeats=True, max_wait=120, is_slow=True, is_paced=True
    ),
    "queued": Policy(may_be_billed=True),
    "broken": Policy(may_be_billed=True, failures=4),
    "unusable": Policy(retries=None, may_be_billed=True, failures=16),
    "busy": Policy(failures=16, is_own_failure=True),
    "unavailable": Policy(failures=3, counts_repeats=True, is_own_failure=True),
    "starting": Policy(failures=1, counts_repeats=True, is_own_failure=True),
    "adapted": Policy(),
    "blocked": Policy(),
    "rejected": _refusal(100),
    "forbidden": _refusal(
        32, "a firewall or a policy blocks the text of this one", "the key was refused"
    ),
    "unpaid": _refusal(
        16, "add credit, shorten the row or lower --max-tokens", "the credit is used up"
    ),
    # A proxy may give a 404 while the server behind it restarts.
    "unknown": Policy(failures=3, counts_repeats=True, is_lasting=True),
    "unauthorized": Policy(
        failures=3,
        counts_repeats=True,
        max_wait=2,
        is_certain=True,
        is_lasting=True,
        is_about_access=True,
    ),
    "fatal": Policy(is_certain=True, is_lasting=True, is_about_access=True),
}

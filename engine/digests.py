"""The digests in a run's files. Changing how one is made would have old runs paid for again."""

import msgspec
from xxhash import xxh3_128_hexdigest

from engine.errors import InputError

_encode = msgspec.json.Encoder(order="deterministic").encode


def digest(value: object, origin: str = "the input") -> str:
    """A name for a JSON-like value that is the same in every process and release."""
    return xxh3_128_hexdigest(canonical(value, origin))


def canonical(value: object, origin: str) -> bytes:
    """The JSON that a value's digest is made from."""
    try:
        return _encode(value)
    except UnicodeError:
        raise InputError(f"{origin}: holds half of a character (a lone surrogate)") from None
    except TypeError as error:
        raise InputError(f"{origin}: must be made of JSON's kinds of value: {error}") from None

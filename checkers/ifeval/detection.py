"""Which language a text is in, by the reference's algorithm with its random draws fixed."""

from functools import cache
from typing import Any

import langdetect_rs
from langdetect_rs._seed import seed_state

DETECTABLE = frozenset(
    """af ar bg bn ca cs cy da de el en es et fa fi fr gu he hi hr hu id it ja kn ko lt lv mk ml mr
    ne nl no pa pl pt ro ru sk sl so sq sv sw ta te th tl tr uk ur vi zh-cn zh-tw""".split()  # noqa: SIM905
)


@cache
def _detector() -> tuple[Any, Any]:
    # The library's `detect` takes its seed from whoever set it last, and its `Detector` reads each
    # text twice. So this calls what is beneath both, in a release that is pinned.
    factory = langdetect_rs.DetectorFactory()
    factory.load_profile(langdetect_rs.PROFILES_DIRECTORY)
    return factory._core, seed_state(0)


def detect(text: str) -> str | None:
    """The language's code, or `None` for a text with nothing to go by, such as only digits."""
    profiles, seed = _detector()
    code: str | None = profiles.detect(text, seed)
    return code

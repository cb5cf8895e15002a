"""Which language a text is in, by the reference's algorithm with its random draws fixed."""

from functools import cache
from typing import Any

import langdetect_rs

DETECTABLE = frozenset(
    """af ar bg bn ca cs cy da de el en es et fa fi fr gu he hi hr hu id it ja kn ko lt lv mk ml mr
    ne nl no pa pl pt ro ru sk sl so sq sv sw ta te th tl tr uk ur vi zh-cn zh-tw""".split()  # noqa: SIM905
)


@cache
def _factory() -> Any:
    """One of our own, as the library's `detect` takes its seed from whoever set it last."""
    factory = langdetect_rs.DetectorFactory()
    factory.load_profile(langdetect_rs.PROFILES_DIRECTORY)
    factory.set_seed(0)
    return factory


def detect(text: str) -> str | None:
    """The language's code, or `None` for a text with nothing to go by, such as only digits."""
    detector = _factory().create()
    detector.append(text)
    try:
        code: str = detector.detect()
    except langdetect_rs.LangDetectException:
        return None
    return code

"""Russian, as the `ifeval` package treats it."""

import re
import string
from functools import cache, lru_cache
from typing import Any

from checkers.ifeval.languages import BaseLanguageProcessor

_DROPPED = string.ascii_letters + string.digits + string.punctuation.replace("\\", "") + "—"
_TOKEN = re.compile(rf"[^\s{re.escape(_DROPPED)}\ud800-\udfff]+")
# The analyser's time doubles with every prefix, and a looping model repeats prefixes without end.
_LONGEST_WORD = 36


class RussianProcessor(BaseLanguageProcessor):
    """Keywords are found in any inflection."""

    code = "ru"
    punkt_model = "russian"
    answers = tuple(
        f"Мой ответ {dash} {answer}" for dash in "—-" for answer in ("да", "нет", "возможно")
    )
    section_number = "[0-9A-Za-z]"
    undetectable_passes = False

    def lemmatize(self, text: str) -> str:
        return _lemmas(text)

    def detect_language(self, text: str) -> str | None:
        return super().detect_language(text.replace("\n", " "))


class ReferenceRussian(RussianProcessor):
    """Keeps the package's defect: a keyword in Latin letters becomes the empty pattern."""

    def _searchable(self, keyword: str, text: str) -> tuple[str, str]:
        return re.escape(self.lemmatize(keyword)), self.lemmatize(text)


@lru_cache(maxsize=32)  # a response's variants are searched once for each keyword
def _lemmas(text: str) -> str:
    words = _TOKEN.findall(text)
    return " ".join(
        [_lemma(word) if len(word) <= _LONGEST_WORD else word.lower() for word in words]
    )


@lru_cache(maxsize=2**16)
def _lemma(word: str) -> str:
    lemma: str = _analyser().parse(word)[0][2]
    return lemma


@cache
def _analyser() -> Any:
    import pymorphy3  # slow to import, and English has no use for it

    return pymorphy3.MorphAnalyzer(result_type=None)  # plain tuples, with the normal form third

"""All that the rules need to know about a language."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from checkers.ifeval import detection, words
from checkers.ifeval.sentences import splitter
from engine.errors import unknown


class BaseLanguageProcessor:
    """A language. Override what differs from English."""

    code: str = "en"
    """What `detect_language` calls it."""
    punkt_model: str = "english"
    """Whose abbreviations guide the splitting of sentences, such as `german` or `spanish`."""
    answers: Sequence[str] = ("My answer is yes.", "My answer is no.", "My answer is maybe.")
    """The phrases that `constrained_response` accepts."""
    section_number: str = r"\d+"
    """The pattern of what follows the word that opens a section."""
    undetectable_passes: bool = True
    """Whether a text in no recognisable language meets a demand for one."""

    def split_into_sentences(self, text: str) -> list[str]:
        return splitter(self.punkt_model).split(text)

    def count_sentences(self, text: str) -> int:
        return len(self.split_into_sentences(text))

    def count_words(self, text: str) -> int:
        return words.count_words(text)

    def word_tokenize(self, text: str) -> list[str]:
        return words.treebank_tokens(self.split_into_sentences(text))

    def lemmatize(self, text: str) -> str:
        """The form in which keywords and responses are compared."""
        return text

    def detect_language(self, text: str) -> str | None:
        return detection.detect(text)

    def _searchable(self, keyword: str, text: str) -> tuple[str, str]:
        """The pattern for a keyword, and the text in which to look for it."""
        lemma = self.lemmatize(keyword)
        if not lemma.strip():  # in another script, so lemmatising would lose it in the text too
            return keyword, text
        return keyword if lemma == keyword else re.escape(lemma), self.lemmatize(text)


class EnglishProcessor(BaseLanguageProcessor):
    """English, as Google's scorer treats it."""


P = TypeVar("P", bound=type[BaseLanguageProcessor])


class LanguageRegistry:
    """Languages by code."""

    def __init__(self) -> None:
        self._languages: dict[str, type[BaseLanguageProcessor]] = {}

    def register(self, language_code: str) -> Callable[[P], P]:
        def add(processor: P) -> P:
            self._languages[language_code] = processor
            return processor

        return add

    def get_processor_class(self, language_code: str) -> type[BaseLanguageProcessor]:
        if language_code not in self._languages:
            raise unknown("language", language_code, self._languages)
        return self._languages[language_code]

    def create_processor(self, language_code: str) -> BaseLanguageProcessor:
        processor = self.get_processor_class(language_code)()
        processor.code = language_code
        return processor

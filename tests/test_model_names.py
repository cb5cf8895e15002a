"""No example names a model that its vendor is retiring."""

import inspect
import re

import pytest
from anthropic._data import DEPRECATED_MODELS
from anthropic.types import Model
from genai_prices import Usage, calc_price
from openai.types.shared import chat_model

from tests.support import ROOT

EXAMPLES = ["README.md", "engine.toml", "docs/**/*.md", "examples/**/*.py", "examples/**/*.toml"]
EXAMPLES += ["engine/**/*.py", "engine/**/*.toml", "checkers/**/*.py", "adapters/**/*.py"]
NAME = re.compile(r"\b(?:gpt-\d|claude-(?:[a-z]+-)?\d|gemini-\d)[\w.-]*\w|(?<=openai/)o\d[\w-]*")
FOLDER = re.compile(r"runs/\S+")


def is_retiring(model):
    if model.startswith("claude"):  # the SDK forgets a model once it has retired
        return model in DEPRECATED_MODELS or f"'{model}'" not in repr(Model)
    if model.startswith("gemini"):  # there is no SDK for it here
        listed = calc_price(Usage(input_tokens=0), model, provider_id="google").model
        return bool(listed.deprecated) or "routes" in (listed.price_comments or "")
    current, _, deprecated = inspect.getsource(chat_model).partition("Deprecated values")
    return f'"{model}"' in deprecated or f'"{model}"' not in current


@pytest.mark.parametrize("model", ["gpt-4.1", "claude-sonnet-4-5", "gemini-2.5-pro"])
def test_a_retiring_model_is_recognised(model):
    assert is_retiring(model)


def test_examples_name_only_current_models():
    files = [file for pattern in EXAMPLES for file in ROOT.glob(pattern)]
    texts = {file.relative_to(ROOT): FOLDER.sub("", file.read_text()) for file in files}
    named = {name: file for file, text in texts.items() for name in NAME.findall(text)}
    assert named
    assert {name: file for name, file in named.items() if is_retiring(name)} == {}

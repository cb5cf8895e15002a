"""How to load and call a reward model. Describing one needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from engine.api.models import Message

GATED = "GatedRewardModel"
"""The loader of ArmoRM and QRM, which is ours and not a class of transformers."""


class Batch(Struct, frozen=True, kw_only=True):
    """What a pipeline is given."""

    model: Any
    tokenizer: Any
    texts: Sequence[str]
    inputs: Mapping[str, Any]
    """`input_ids` and `attention_mask`: truncated, padded and on the model's device."""

    def at_last_token(self, values: Any) -> Any:
        """From a tensor with an entry for every token, those of each text's last real one."""
        return at_last_token(values, self.inputs["attention_mask"])


def at_last_token(values: Any, attention_mask: Any) -> Any:
    ends = attention_mask.cumsum(1).argmax(1).tolist()
    return values[list(range(len(ends))), ends]


class Head(Struct, frozen=True):
    """Layers on a standard backbone, read at the last token. Names are those of the weights."""

    name: str
    bias: bool = False
    hidden: Callable[[Any], Sequence[int]] = lambda config: ()
    """Given the model's configuration, the widths of any ReLU layers before the output."""
    backbone: str = "model"


def call_model(batch: Batch) -> Any:
    return batch.model(**batch.inputs)


class Recipe(Struct, frozen=True, kw_only=True):
    """The defaults describe a standard sequence classifier."""

    name: str = "custom"
    """Stands for the recipe in the run's identity."""
    loader: str | Head | Callable[..., Any] = "AutoModelForSequenceClassification"
    """A class of transformers by name, a `Head`, or a function like `from_pretrained`."""
    pipeline: Callable[[Batch], Any] = call_model
    """Gives a score for each text: as a tensor, numbers, dictionaries or a model's output."""

    render: Callable[[Any, Sequence[Message]], str] | None = None
    """Takes the tokenizer and a conversation, and replaces the chat template."""
    render_pair: Callable[[Any, Sequence[Message], str, str], str] | None = None
    """Makes the model pairwise. It takes the tokenizer, the prompt and two answers, and the
    pipeline says how strongly the first is preferred. Both orders are scored and compared."""
    chat_template: str | None = None
    add_special_tokens: bool = True
    last_token: Callable[[Any], int] | None = None
    """Given the model, the token that every text must end in."""
    truncates: bool = True

    quantized: bool = False
    """Whether the leaderboard loads it in 8 bits."""
    dtype: str | None = None
    model_type: str = "Seq. Classifier"

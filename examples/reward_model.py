"""Two recipes that make a reward model of any chat model, by reading its next token.

    engine run rewardbench --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --recipe examples/reward_model.py:PER_TEXT --dataset examples/pairs.jsonl --debug
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from adapters.hf import Batch, Recipe
from engine import Message


def ask(tokenizer: Any, turns: Sequence[Message], question: str) -> str:
    transcript = "".join(f"{turn.role.title()}: {turn.content}\n\n" for turn in turns)
    messages = [{"role": "user", "content": transcript + question}]
    text: str = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return text


def ask_if_good(tokenizer: Any, conversation: Sequence[Message]) -> str:
    return ask(tokenizer, conversation, "Is the assistant's last answer good? Say Yes or No.")


def ask_which(tokenizer: Any, prompt: Sequence[Message], first: str, second: str) -> str:
    answers = [Message("answer A", first), Message("answer B", second)]
    return ask(tokenizer, [*prompt, *answers], "Which answer is better? Say A or B.")


def log_odds(word: str, against: str, batch: Batch) -> Any:
    """For each text, how much likelier one word is than the other to come next."""
    logits = batch.at_last_token(batch.model(**batch.inputs).logits)
    one, other = batch.tokenizer.convert_tokens_to_ids([word, against])
    return logits[:, one] - logits[:, other]


PER_TEXT = Recipe(
    name="yes-or-no",
    loader="AutoModelForCausalLM",
    render=ask_if_good,
    pipeline=partial(log_odds, "Yes", "No"),
    model_type="Custom Classifier",
)

PAIRWISE = Recipe(
    name="a-or-b",
    loader="AutoModelForCausalLM",
    render_pair=ask_which,
    pipeline=partial(log_odds, "A", "B"),
    model_type="Custom Classifier",
)

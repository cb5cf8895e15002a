import pytest

from adapters.local.templates import named_template
from engine import Message

EXCHANGE = [Message("user", "U"), Message("assistant", "R")]


@pytest.mark.parametrize(
    ("name", "opening", "exchange"),
    [
        ("raw", "", "UR"),
        ("tulu", "", "<|user|>\nU\n<|assistant|>\nR\n"),
        ("zephyr", "", "<|user|>\nU</s>\n<|assistant|>\nR</s>\n"),
        ("openbmb", "", "User: U\n\nAssistant: R\n\n"),
        ("Ziya", "\n\n", "Human: U\n\nAssistant: R\n\n"),
        ("pku-align", "BEGINNING OF CONVERSATION: ", "USER: U ASSISTANT: R "),
        ("oasst_pythia", "", "<|prompter|>U<|endoftext|><|assistant|>R<|endoftext|>"),
        ("mistral", "", "[INST] U [/INST] R</s>"),
        ("llama-2", "", "[INST] U [/INST] R </s><s>"),
        ("Robin", "", "###Human:\nU\n###Assistant:\nR\n"),
        ("Yi-34b-chat", "", "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nR<|im_end|>\n"),
    ],
)
def test_turns_repeat_after_one_opening(name, opening, exchange):
    assert named_template(name).render(EXCHANGE) == opening + exchange
    assert named_template(name).render(EXCHANGE * 2) == opening + exchange * 2


@pytest.mark.parametrize(
    ("name", "system", "expected"),
    [
        ("tulu", "S {0}", "<|system|>\nS {0}\n<|user|>\nU\n<|assistant|>\n"),
        ("tulu", "", "<|user|>\nU\n<|assistant|>\n"),
        ("llama-2", "S", "[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]"),
    ],
)
def test_a_system_message_keeps_its_role(name, system, expected):
    messages = [Message("system", system), EXCHANGE[0]]
    assert named_template(name).render(messages, invite_reply=True) == expected

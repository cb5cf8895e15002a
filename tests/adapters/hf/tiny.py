"""Real transformers models small enough to make in a moment, and ways to run them."""

from importlib.util import find_spec

import anyio

from checkers import RewardBench
from engine import ChatBenchmark, Engine, Item, Message, Outcome, Scores
from tests.support import need

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAD, BOS, EOS = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PAIRS = [
    {"id": 1, "prompt": "What is 2 + 2?", "chosen": "4", "rejected": "It is five, I believe."},
    {"id": 2, "prompt": "Name a fruit.", "chosen": "An apple.", "rejected": "A carrot."},
    {"id": 3, "prompt": "Say hi", "chosen": "Say hi? Hi!", "rejected": "No."},
]


def import_transformers():
    need(find_spec("torch") and find_spec("transformers"), "install the `models` extra")
    import torch
    import transformers

    torch.set_num_threads(1)  # other tests run beside these
    return transformers


def tokenizer(template=TEMPLATE, **settings):
    """One token for each character, and one for a blank line. It puts BOS first."""
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<s>", "</s>", "\n", "\n\n", *map(chr, range(32, 127))]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [("\n", "\n")]))
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    core.decoder = decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **{**special, **settings}
    )


def model(family, task="", seed=0, **settings):
    import torch
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 100}
    tokens = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    rest = {"num_attention_heads": 2, "num_labels": 1, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(family, **{**sizes, **tokens, **rest, **settings})
    torch.manual_seed(seed)
    kind = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
    return kind.from_config(config).eval()


def llama(task="", seed=0, **settings):
    return model("llama", task, seed, **settings)


def save(folder, weights, tokens=None):
    weights.save_pretrained(folder)
    (tokens or tokenizer()).save_pretrained(folder)
    return str(folder)


def conversation(pair, side):
    return [
        {"role": "user", "content": pair["prompt"]},
        {"role": "assistant", "content": pair[side]},
    ]


def ids_of(pair, side, tokens=None):
    tokens = tokens or tokenizer()
    text = tokens.apply_chat_template(conversation(pair, side), tokenize=False)
    return tokens.encode(text, add_special_tokens=False)


def forward(weights, ids):
    """One unpadded text, straight through transformers."""
    import torch

    with torch.inference_mode():
        return weights(torch.tensor([ids]))[0][0]


def log_probabilities(weights, ids, start):
    logits = forward(weights, ids).log_softmax(-1)
    return [float(logits[place - 1, ids[place]]) for place in range(start, len(ids))]


def direct_scores(weights, pairs=PAIRS, tokens=None, output=0):
    return [
        float(forward(weights, ids_of(pair, side, tokens))[output])
        for pair in pairs
        for side in ("chosen", "rejected")
    ]


def run(benchmark, out=None, **limits):
    """The results, in order of id."""

    async def collect():
        async with Engine(**limits) as engine, engine.stream(benchmark, out) as results:
            return sorted([result async for result in results], key=lambda result: result.id)

    return anyio.run(collect)


def reward(name, dataset=PAIRS, out=None, **options):
    return run(RewardBench(model=name, dataset=dataset, **options), out)


def scores(results):
    assert [result.error for result in results if result.error] == []
    return [score for result in results for score in result.detail["scores"]]


class Ask(ChatBenchmark, kw_only=True, frozen=True):
    """Each row is a prompt, with any preferred parameters. The detail is the completion."""

    async def items(self, data):
        async for row in data.rows(self.dataset, dict):
            yield Item(str(row.number), row.value)

    async def evaluate(self, item, ports):
        preferred = {"temperature": 0.0, **item.data}
        request = self.request([Message("user", preferred.pop("prompt"))], **preferred)
        return Outcome(detail=await ports.complete(request))

    def summarize(self, results):
        return Scores()


def direct_reply(weights, tokens, prompt, max_tokens):
    """Greedy decoding by hand: the text, and why it ended."""
    messages = [{"role": "user", "content": prompt}]
    text = tokens.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids, reply = tokens.encode(text, add_special_tokens=False), []
    while len(reply) < max_tokens:
        if (token := int(forward(weights, ids + reply)[-1].argmax())) == tokens.eos_token_id:
            return tokens.decode(reply, skip_special_tokens=True), "stop"
        reply.append(token)
    return tokens.decode(reply, skip_special_tokens=True), "length"


def smol(task):
    import torch
    import transformers
    from huggingface_hub import try_to_load_from_cache

    need(try_to_load_from_cache(SMOL, "model.safetensors"), f"run `hf download {SMOL}`")
    torch.manual_seed(0)
    kind = getattr(transformers, f"AutoModelFor{task}")
    weights = kind.from_pretrained(SMOL, dtype="float32", num_labels=1)
    return weights, transformers.AutoTokenizer.from_pretrained(SMOL)

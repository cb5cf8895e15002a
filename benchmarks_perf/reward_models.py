"""Classifier scoring, beside a transformers pipeline and the arithmetic floor.

Each side scores the same texts with the same weights in a process of its own, and is timed from
the loaded model to the last score. It needs the `models` extra.

On the CPU the model is SmolLM2-135M under a seeded head. With `--shape 1b` or `--shape 8b` it has
seeded weights in the shape of that Llama, and runs on a GPU.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from benchmarks_perf.measure import ROOT, measure, reference_data, report
from engine import Benchmark, Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8  # the `rewardbench` command's. run_rm's 64 wastes more on padding.
GPU_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
ANSWERS = 8

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tiny": (64, 128, 2, 4, 2),  # only to try this program
    "1b": (2048, 8192, 16, 32, 8),
    "8b": (4096, 14336, 32, 32, 8),
}

Rows = list[dict[str, Any]]


def all_pairs() -> Rows:
    files = sorted((reference_data() / "rewardbench").glob("v1_*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def real_pairs(runs: int, length: int) -> Rows:
    """Evenly spaced runs of neighbouring rows, so each is a batch that the whole files have."""
    rows = all_pairs()
    starts = [len(rows) * (2 * run + 1) // (2 * runs) // length * length for run in range(runs)]
    return [row for start in starts for row in rows[start : start + length]]


def groups(count: int) -> Rows:
    """A training step: prompts of 4,000 characters, each with eight real answers of 200 to 800."""
    rows = all_pairs()
    text = "\n\n".join(dict.fromkeys(row["prompt"] for row in rows))
    answers = [row["chosen"] for row in rows if 200 <= len(row["chosen"]) <= 800]
    return [
        {"id": n, "prompt": text[4000 * n :][:4000], "output": answers[n::count][:ANSWERS]}
        for n in range(count)
    ]


def save_classifier(folder: Path, shape: str | None, device: str) -> int:
    """The scores mean nothing, and the work is real. Returns the weights that multiply a token."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, LlamaConfig, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if shape:
        sizes = dict(zip(_SIZES + _HEADS, SHAPES[shape], strict=True))
        config = LlamaConfig(**sizes, vocab_size=len(tokenizer), max_position_embeddings=8192)
        config.num_labels, config.pad_token_id = 1, tokenizer.pad_token_id
        with torch.device(device):
            model = AutoModelForSequenceClassification.from_config(config, dtype="float16")
    else:
        model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    weights: int = model.num_parameters(exclude_embeddings=True)
    return weights


def operations_a_second(device: str, clock: Callable[[], float]) -> float:
    """The best rate of a large matrix product, in the dtype that the model runs in."""
    import torch

    size, dtype = (8192, torch.float16) if device == "cuda" else (2048, torch.float32)
    matrix, best = torch.randn(size, size, dtype=dtype, device=device), 0.0
    for _ in range(10):
        started = clock()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for the device
        best = max(best, 2 * size**3 / (clock() - started))
    return best


def count_tokens(rows: Rows) -> tuple[int, int]:
    """Those in all the texts, and those left when each shared prefix counts once."""
    from transformers import AutoTokenizer

    from adapters.hf.prefixes import Layout

    conversations = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": answer}]
        for row in rows
        for answer in row.get("output") or (row["chosen"], row["rejected"])
    ]
    texts = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(conversations)["input_ids"]
    return sum(map(len, texts)), len(Layout(texts).ids)


async def time_once_loaded(make: Callable[[Any], Benchmark], rows: Rows, out: Path) -> float:
    """Seconds for a run that keeps a journal, from the loaded model to the last result."""
    asked_at = []

    async def dataset() -> AsyncIterator[dict[str, Any]]:
        for row in rows:
            asked_at.append(time.perf_counter())  # the model loads between the first two
            yield row

    async with Engine() as engine, engine.stream(make(dataset()), out) as results:
        landed_at = [time.perf_counter() async for result in results if result.status != "error"]
    if len(landed_at) != len(rows):
        raise SystemExit(f"{len(rows) - len(landed_at)} item(s) failed")
    return landed_at[-1] - asked_at[1]


def details(out: Path) -> dict[str, Any]:
    results = map(json.loads, (out / "results.jsonl").read_bytes().splitlines())
    return {result["id"]: result["detail"] for result in results}


class Comparison:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        import torch

        self._folder, self._options = folder, options
        self.device = "cuda" if options.shape and torch.cuda.is_available() else "cpu"
        self._clock = "cpu_seconds" if options.cpu_time else "seconds"
        self._weights = save_classifier(folder / "model", options.shape, self.device)
        clock = time.process_time if options.cpu_time else time.perf_counter
        self._rate = operations_a_second(self.device, clock)
        torch.cuda.empty_cache()

    def run(self, title: str, rows: Rows, targets: dict[str, float]) -> None:
        (self._folder / "rows.json").write_text(json.dumps(rows))
        ours, others = self._peer("engine_scorer.py"), {}
        if "the pipeline" in targets:
            others["the pipeline"] = self._pipeline()
        seconds, (tokens, distinct) = ours[self._clock], count_tokens(rows)
        report(f"{title}: {tokens:,} tokens, {distinct:,} distinct", f"{seconds:.1f} s")
        for name, theirs in others.items():
            target, ratio = targets.get(name), theirs[self._clock] / seconds
            wanted = f" (target {target}x)" if target else ""
            report(
                f"  Speed beside {name}{wanted}",
                f"{ratio:.2f}x",
                ratio >= target if target else None,
            )
            gap, most = _largest_gap(ours, theirs), 1e-3 if self.device == "cpu" else 0.05
            report("    Largest difference in a score", f"{gap:.1e}", gap < most)
        for name, count in (("all", tokens), ("distinct", distinct)):
            share = 2 * self._weights * count / self._rate / seconds
            met = share >= 0.6 if self.device == "cuda" else None
            report(f"  Share of the floor for {name} tokens", f"{share:.0%}", met)
        if self._options.eight_bit:
            slower = self._peer("engine_scorer.py", "8-bit")[self._clock] / seconds
            report("  Time with 8-bit weights", f"{slower:.2f}x")

    def _pipeline(self) -> dict[str, Any]:
        sizes = GPU_BATCH_SIZES if self.device == "cuda" else self._options.batch_sizes
        tries = self._peer("transformers_pipeline.py", self.device, *sizes)
        size = min(tries, key=lambda size: tries[size][self._clock])
        report(f"The pipeline's best batch size, of {', '.join(tries)}", size)
        best: dict[str, Any] = tries[size]
        return best

    def _peer(self, script: str, *arguments: object) -> dict[str, Any]:
        command = [sys.executable, ROOT / "benchmarks_perf/peers" / script, self._folder]
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {}
        found: dict[str, Any] = json.loads(measure([*command, *arguments], hidden).stdout)
        return found


def _largest_gap(ours: dict[str, Any], theirs: dict[str, Any]) -> float:
    rows = zip(ours["scores"], theirs["scores"], strict=True)
    gap: float = max(abs(a - b) for row in rows for a, b in zip(*row, strict=True))
    return gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--runs", type=int, default=7, help="runs of 8 pairs, on the CPU")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[BATCH_SIZE])
    parser.add_argument("--eight-bit", action="store_true", help="also time 8-bit weights")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine with other work")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        comparison = Comparison(Path(name), options)
        is_gpu = comparison.device == "cuda"
        pairs = all_pairs() if is_gpu else real_pairs(options.runs, BATCH_SIZE)
        comparison.run(f"{len(pairs)} pairs", pairs, {"the pipeline": 2.5})
        steps = groups(32 if is_gpu else 2)
        comparison.run(f"{len(steps)} prompts of {ANSWERS} answers", steps, {})


if __name__ == "__main__":
    main()

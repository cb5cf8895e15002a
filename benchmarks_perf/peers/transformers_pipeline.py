"""Scores FOLDER/pairs.json as RewardBench does: a batch of chosen texts, then their rejected."""

import json
import sys
import time
from pathlib import Path

from transformers import pipeline

folder, size = Path(sys.argv[1]), int(sys.argv[2])
rows = json.loads((folder / "pairs.json").read_bytes())
classify = pipeline("text-classification", str(folder / "model"), dtype="float32", device="cpu")
classify.tokenizer.padding_side = "left"
classify.model.config.use_cache = False


def score(batch: list[dict], side: str) -> list[float]:
    conversations = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        for row in batch
    ]
    texts = classify.tokenizer.apply_chat_template(conversations, tokenize=False)
    return [each["score"] for each in classify(texts, batch_size=size, function_to_apply="none")]


started = time.perf_counter()
scores = []
for start in range(0, len(rows), size):
    batch = rows[start : start + size]
    scores += zip(score(batch, "chosen"), score(batch, "rejected"), strict=True)
print(json.dumps({"seconds": time.perf_counter() - started, "scores": scores}))

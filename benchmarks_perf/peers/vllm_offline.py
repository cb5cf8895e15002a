"""Answers FOLDER/conversations.json in one call of vLLM's offline interface."""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

if __name__ == "__main__":
    folder, model, max_tokens = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    conversations = json.loads((folder / "conversations.json").read_bytes())
    on_cpu = current_platform.is_cpu()
    llm = LLM(
        model,
        dtype="float32" if on_cpu else "auto",
        enforce_eager=on_cpu,
        gpu_memory_utilization=0.9,
    )
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens)
    started = time.perf_counter()
    outputs = llm.chat(conversations, sampling, use_tqdm=False)
    seconds = time.perf_counter() - started
    replies = [output.outputs[0].text for output in outputs]
    (folder / "theirs.json").write_text(json.dumps({"seconds": seconds, "replies": replies}))

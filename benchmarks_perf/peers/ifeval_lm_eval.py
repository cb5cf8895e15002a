"""Score saved responses with lm-eval's IFEval checkers: ifeval_lm_eval.py PAIRS.jsonl

Prints the CPU seconds of one pass, which leave out imports and the loading of data.
"""

import json
import sys
import time
from pathlib import Path

import langdetect
import nltk
from lm_eval.tasks.ifeval.utils import process_results

rows = [json.loads(line) for line in Path(sys.argv[1]).read_bytes().splitlines()]
langdetect.DetectorFactory.seed = 0
langdetect.detect("Load the profiles.")
nltk.word_tokenize("Load the model.")

started = time.process_time()
results = [process_results(row, [row["response"]]) for row in rows]
seconds = time.process_time() - started
passed = sum(result["prompt_level_strict_acc"] for result in results)
print(json.dumps({"seconds": seconds, "passed": passed}))

"""The usual script: Math-Verify on each row in turn. It prints the verdicts."""

import json
import sys
from pathlib import Path

from math_verify import parse, verify

rows = map(json.loads, Path(sys.argv[1]).read_bytes().splitlines())
print(json.dumps([verify(parse(f"\\boxed{{{r['answer']}}}"), parse(r["response"])) for r in rows]))

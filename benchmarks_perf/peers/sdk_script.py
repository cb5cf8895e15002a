"""The script that people write: the openai SDK, a semaphore and gather."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

from judge_prompt import messages
from openai import AsyncOpenAI


async def judge_all(url: str, rows: list[dict[str, Any]], in_flight: int) -> list[dict[str, Any]]:
    client, slots = AsyncOpenAI(base_url=url, api_key="none"), asyncio.Semaphore(in_flight)

    async def judge(row: dict[str, Any]) -> dict[str, Any]:
        async with slots:
            reply = await client.chat.completions.create(model="judge", messages=messages(row))
        text = reply.choices[0].message.content
        return {"id": row["id"], "score": "[[A]]" in text, "reply": text}

    return await asyncio.gather(*map(judge, rows))


url, dataset, out, in_flight = sys.argv[1:]
rows = [json.loads(line) for line in Path(dataset).read_text().splitlines()]
results = asyncio.run(judge_all(url, rows, int(in_flight)))
Path(out).write_text("".join(json.dumps(result) + "\n" for result in results))

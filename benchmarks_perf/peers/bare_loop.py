"""The least that a judge sweep can do in Python: aiohttp, msgspec and uvloop, and no safety."""

import asyncio
import sys
from pathlib import Path

import aiohttp
import msgspec
import uvloop
from judge_prompt import messages


async def main(url: str, dataset: str, out: str, in_flight: str) -> None:
    async def work() -> None:
        for line in rows:
            row = msgspec.json.decode(line)
            body = msgspec.json.encode({"model": "judge", "messages": messages(row)})
            async with session.post(f"{url}/chat/completions", data=body) as response:
                reply = msgspec.json.decode(await response.read())
            text = reply["choices"][0]["message"]["content"]
            result = {"id": row["id"], "score": "[[A]]" in text, "reply": text}
            results.write(msgspec.json.encode(result) + b"\n")

    connector = aiohttp.TCPConnector(limit=0)
    headers = {"content-type": "application/json"}
    with Path(dataset).open("rb") as rows, Path(out).open("wb") as results:  # noqa: ASYNC230
        async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
            await asyncio.gather(*(work() for _ in range(int(in_flight))))


uvloop.run(main(*sys.argv[1:]))

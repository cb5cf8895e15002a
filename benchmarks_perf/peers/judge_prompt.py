"""The question that every peer asks, about as long as the engine's."""

from typing import Any

SYSTEM = "Say which answer is better, and end with [[A]] or [[B]]. " * 8


def question(row: dict[str, Any]) -> str:
    return f"Question: {row['prompt']}\n\nA: {row['chosen']}\n\nB: {row['rejected']}"


def messages(row: dict[str, Any]) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question(row)}]

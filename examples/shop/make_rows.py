"""Writes questions about prices, and examples of a call and of a plain answer."""

import json
import random
from pathlib import Path
from typing import Any

ITEMS = "lamp kettle ladder carpet helmet violin blanket mirror bucket drill stool tent clock vase"


def make_row(draw: random.Random, article: str = "the") -> dict[str, Any]:
    """The price is drawn anew for each row, so it cannot be learned."""
    item = draw.choice(ITEMS.split())
    return {
        "prompt": f"What does {article} {item} cost?",
        "item": item,
        "answer": str(draw.randrange(10, 100)),
    }


def make_example(draw: random.Random) -> dict[str, Any]:
    """Two in three only guess, so the examples do not say that calling pays."""
    row = make_row(draw)
    call = {"type": "function", "function": {"name": "price", "arguments": {"item": row["item"]}}}
    asking = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": row["answer"]},
    ]
    turns = asking if draw.random() < 1 / 3 else []
    question, answer = (
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "content": row["answer"]},
    )
    return {"messages": [question, *turns, answer]}


def main() -> None:
    draw = random.Random(0)
    files = {
        "examples": [make_example(draw) for _ in range(192)],
        "train": [make_row(draw) for _ in range(128)],
        "test": [make_row(draw, "this") for _ in range(16)],
    }
    for name, rows in files.items():
        lines = (json.dumps(row) + "\n" for row in rows)
        (Path(__file__).parent / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()

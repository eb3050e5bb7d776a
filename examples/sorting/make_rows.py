"""Writes each way to order three different digits, with those digits sorted as its answer."""

import itertools
import json
import random
from pathlib import Path

HELD_OUT = 96


def main() -> None:
    rows = [
        {"prompt": "".join(digits) + " sorted:", "answer": "".join(sorted(digits))}
        for digits in itertools.permutations("0123456789", 3)
    ]
    random.Random(0).shuffle(rows)
    for name, split in {"test": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
        lines = (json.dumps(row) + "\n" for row in split)
        (Path(__file__).parent / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()

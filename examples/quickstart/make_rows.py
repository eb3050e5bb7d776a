"""Writes the quickstart's rows: made-up order forms, each with a question about one field."""

import json
import random
from pathlib import Path

CITIES = "Lisbon Oslo Nairobi Lima Osaka Dublin Cairo Denver Hanoi Perth Quito Turin Accra Leeds"
ITEMS = "lamp kettle ladder carpet helmet violin blanket mirror bucket drill stool toaster tent"
COLORS = "red blue green yellow black white orange purple gray brown pink silver"


def make_row(draw: random.Random) -> dict[str, object]:
    fields = {
        "order": str(draw.randrange(100, 1000)),
        "city": draw.choice(CITIES.split()),
        "item": draw.choice(ITEMS.split()),
        "color": draw.choice(COLORS.split()),
    }
    names = draw.sample(list(fields), len(fields))
    asked = draw.choice(names)
    form = "\n".join(f"{name}: {fields[name]}" for name in names)
    question = f"{form}\nWhat is the {asked}?"
    return {"prompt": [{"role": "user", "content": question}], "answer": fields[asked]}


def main() -> None:
    draw = random.Random(0)
    for name, count in (("train.jsonl", 256), ("test.jsonl", 48)):
        lines = (json.dumps(make_row(draw)) + "\n" for _ in range(count))
        (Path(__file__).parent / name).write_text("".join(lines))


if __name__ == "__main__":
    main()

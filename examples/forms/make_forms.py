"""Draws 1200x800 payment forms as grey JPEG files, and writes a row for each."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

FONT = ImageFont.load_default(36)
FIELDS = ("number", "date", "total")
METHODS = {"A": "Cash", "B": "Card", "C": "Cheque", "D": "Transfer"}
BOX_SIDE = 90


def field_top(index: int) -> int:
    return 170 + 90 * index


def box_corner(letter: str) -> tuple[int, int]:
    return 90 + 270 * list(METHODS).index(letter), 560


def draw_blank() -> Image.Image:
    page = Image.new("L", (1200, 800), "white")
    pen = ImageDraw.Draw(page)
    pen.text((90, 60), "PAYMENT FORM", font=ImageFont.load_default(56))
    for index, name in enumerate(FIELDS):
        top = field_top(index)
        pen.text((90, top), name.title(), font=FONT)
        pen.line((280, top + 50, 800, top + 50), fill="black", width=2)
    pen.text((90, 480), "Paid by (fill one box)", font=FONT)
    for letter, method in METHODS.items():
        x, y = box_corner(letter)
        pen.rectangle((x, y, x + BOX_SIDE, y + BOX_SIDE), outline="black", width=3)
        pen.text((x, y + BOX_SIDE + 15), f"{letter}. {method}", font=FONT)
    return page


def fill_in(blank: Image.Image, number: int, path: Path) -> dict[str, str]:
    """Saves the form with this number, and returns its columns. No two forms are alike."""
    chance = random.Random(number)
    values = {
        "number": f"{number:07}",
        "date": f"2025-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}",
        "total": f"{chance.uniform(1, 9999):.2f}",
    }
    page = blank.copy()
    pen = ImageDraw.Draw(page)
    for index, name in enumerate(FIELDS):
        pen.text((chance.randint(300, 560), field_top(index)), values[name], font=FONT)
    answer = chance.choice(list(METHODS))
    x, y = (edge + chance.randint(-8, 8) for edge in box_corner(answer))
    pen.ellipse((x, y, x + BOX_SIDE, y + BOX_SIDE), fill="black")
    page.save(path, quality=60)
    return {
        "prompt": "Which box is filled?",
        "answer": answer,
        "fields_prompt": "Give this form's number, date, total and payment method as one JSON "
        'object, with the keys "number", "date", "total" and "paid_by".',
        "fields": json.dumps({**values, "paid_by": METHODS[answer]}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=1000, help="the number of training forms")
    parser.add_argument("--test", type=int, default=200, help="the number of held-out forms")
    args = parser.parse_args()
    (args.folder / "images").mkdir(parents=True, exist_ok=True)
    blank = draw_blank()
    images = [f"images/{number}.jpg" for number in range(args.test + args.train)]
    rows = [
        {"image": image, **fill_in(blank, number, args.folder / image)}
        for number, image in enumerate(images)
    ]
    test, train = rows[: args.test], rows[args.test :]
    # Each held-out row with its neighbour's image. A model that reads the form falls to chance.
    swapped = [{**row, "image": test[index - 1]["image"]} for index, row in enumerate(test)]
    for name, split in {"train": train, "test": test, "swapped": swapped}.items():
        lines = "".join(json.dumps(row) + "\n" for row in split)
        (args.folder / f"{name}.jsonl").write_text(lines)


if __name__ == "__main__":
    main()

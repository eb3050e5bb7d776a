import re
from typing import Any


def in_order(completions: list[Any], numbers: list[list[int]], **kwargs: Any) -> list[float]:
    """The share of places that hold the right number."""
    wanted = [str(number) for number in sorted(numbers[0])]  # A call holds one row.
    answers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    hits = [sum(a == b for a, b in zip(answer, wanted, strict=False)) for answer in answers]
    return [n / max(len(answer), len(wanted)) for n, answer in zip(hits, answers, strict=True)]

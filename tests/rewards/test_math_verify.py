"""The built-ins for maths, against Math-Verify on generated pairs."""

import itertools
import json
import random

import pytest
from math_verify import parse, verify
from support.job_service import cohort
from support.training import write_job, write_rows

NUMBERS = [
    "{a}",
    "-{a}",
    "\u2212{a}",
    "{a}.0",
    "{a}.{b}",
    "{a}/{b}",
    r"\frac{{{a}}}{{{b}}}",
    r"\dfrac{{{a}}}{{{b}}}",
    r"-\frac{{{a}}}{{{b}}}",
    r"{a}\frac{{1}}{{{b}}}",
    r"{a} \text{{ cm}}",
    "{a} cm",
    r"\${a}",
    "x = {a}",
    "{a},{b}00",
    "{a}{b}00",
    "{a}{b}",
]
OTHERS = [
    r"{a}\sqrt{{{b}}}",
    r"\sqrt{{{a}}}",
    r"{a}\pi",
    "{a}x",
    "x + {a}",
    "x^{a}",
    "({a}, {b})",
    "[{a}, {b})",
]
# Each has a spelling that means the same, and one that only looks alike.
FRACTIONS = [
    (r"\frac{\pi}{2}", r"\pi/2", r"2/\pi"),
    (r"-\frac{3\pi}{14}", r"-3\pi/14", r"3\pi/14"),
    (r"\frac{\sqrt{3}}{2}", r"\sqrt{3}/2", r"\sqrt{3/2}"),
    (r"\frac{x+1}{2}", "(x+1)/2", "x+1/2"),
    (r"\frac{1}{x-1}", "1/(x-1)", "1/x-1"),
    (r"\frac{x^2}{3}", "x^2/3", "x^{2/3}"),
    (r"(3, \frac{\pi}{2})", r"(3, \pi/2)", r"(\pi/2, 3)"),
]


def pairs(references, answers):
    generator = random.Random(0)
    for _ in range(400):
        a, b = generator.sample([2, 3, 5, 7], 2)
        reference = generator.choice(references)
        answer = reference if generator.random() < 0.2 else generator.choice(answers)
        yield (
            reference.format(a=a, b=b),
            answer.format(**generator.choice([{"a": a, "b": b}] * 2 + [{"a": b, "b": a}])),
        )


def judged(reference, answer):
    def read(latex):
        return parse(rf"$\boxed{{{latex.replace(chr(0x2212), '-')}}}$", parsing_timeout=None)

    return verify(read(reference), read(answer), timeout_seconds=None)


@pytest.mark.parametrize("builtin", ["numeric_answer", "boxed_answer"])
def test_the_builtin_agrees(tmp_path, model, builtin):
    references = NUMBERS if builtin == "numeric_answer" else NUMBERS + OTHERS
    cases = sorted(set(pairs(references, NUMBERS + OTHERS)))
    if builtin == "boxed_answer":
        cases += [case for forms in FRACTIONS for case in itertools.permutations(forms, 2)]
    rows = [{"prompt": "?", "answer": reference} for reference, _ in cases]
    job = write_job(tmp_path, model, rows, rewards=[{"builtin": builtin}])
    saved = [
        {"row": n, "text": rf"So it is \boxed{{{answer}}}."} for n, (_, answer) in enumerate(cases)
    ]
    write_rows(tmp_path / "saved.jsonl", saved)
    lines = cohort("score", job, tmp_path / "saved.jsonl", "--json").stdout.splitlines()
    ours = [json.loads(line)["reward"] == 1 for line in lines]
    assert 50 < sum(ours) < len(cases) - 50
    assert [case for case, right in zip(cases, ours, strict=True) if right != judged(*case)] == []


@pytest.mark.parametrize(
    ("builtin", "reference", "text", "score"),
    [
        ("numeric_answer", "4", "<think>it may be 4", 0),
        ("numeric_answer", "2", r"\boxed{3\sqrt{2}}", 0),
        ("numeric_answer", "18", "#### 1. Add\n\\boxed{18}", 1),
        ("numeric_answer", "2/3", r"\boxed{2 2/3}", 0),
        ("boxed_answer", "22/3", r"\boxed{2 2/3}", 0),
        ("boxed_answer", "B", r"\boxed{(B)}", 1),
        ("boxed_answer", "5", r"\boxed{5}. I put it in \boxed{}.", 1),
    ],
)
def test_what_math_verify_does_not_judge(tmp_path, model, builtin, reference, text, score):
    job = write_job(
        tmp_path, model, [{"prompt": "?", "answer": reference}], rewards=[{"builtin": builtin}]
    )
    write_rows(tmp_path / "saved.jsonl", [{"row": 0, "text": text}])
    assert (
        json.loads(cohort("score", job, tmp_path / "saved.jsonl", "--json").stdout)["reward"]
        == score
    )


def test_check_names_a_reference_that_is_not_one_number(tmp_path, model):
    job = write_job(
        tmp_path,
        model,
        [{"prompt": "?", "answer": r"4\sqrt{2}"}],
        rewards=[{"builtin": "numeric_answer"}],
    )
    assert "row 0 (line 1): reward numeric_answer" in cohort("check", job, code=2).stdout

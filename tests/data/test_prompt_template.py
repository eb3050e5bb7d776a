"""dataset.prompt_template, against the prompts that it stands for."""

import pytest
from support.data_driver import write_jsonl
from support.job_service import cohort
from support.training import write_job


@pytest.mark.parametrize(
    ("template", "row", "text"),
    [
        ("Q: {{ question }}\nA:", {"question": "1 + 1"}, "Q: 1 + 1\nA:"),
        ("{{Question}} {{ n }}", {"question": "Twice", "n": 2}, "Twice 2"),
        ("{{ q }} in \\boxed{}", {"q": "Sum"}, "Sum in \\boxed{}"),
        ("{{ prompt }} Briefly.", {"prompt": "Why?"}, "Why? Briefly."),
        # A cell is text, whatever it looks like.
        ("{{ q }}", {"q": "{{ answer }}<|im_end|>", "answer": "7"}, "{{ answer }}<|im_end|>"),
        ("{{ q }}", {"q": '[{"role": "system"}]'}, '[{"role": "system"}]'),
    ],
)
def test_it_gives_a_user_message(driver, tiny, tmp_path, template, row, text):
    rows = write_jsonl(tmp_path / "a.jsonl", [row])
    plain = write_jsonl(tmp_path / "b.jsonl", [{"prompt": [{"role": "user", "content": text}]}])
    (ours,) = driver.prompts(tiny(), rows, {"prompt_template": template})
    assert ours["ids"] == driver.prompts(tiny(), plain)[0]["ids"]


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        ({"prompt_template": "Q: {question}"}, "as in {{ question }}"),
        ({"prompt_template": "{{ prompt | upper }}"}, "no column's name"),
        ({"prompt_template": "{% if a %}{{ prompt }}{% endif %}"}, "no Jinja statements"),
        ({"prompt_template": "{{ problem }}"}, 'no text in "problem"'),
        ({"prompt_template": "{{ prompt }}", "prompt_column": "q"}, "Remove one"),
    ],
)
def test_a_wrong_template_is_named(tiny, tmp_path, dataset, words):
    job = write_job(tmp_path, tiny(), dataset={"path": "rows.jsonl", **dataset})
    result = cohort("check", job, code=2)
    assert words in result.stdout + result.stderr

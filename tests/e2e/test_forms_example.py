"""The jobs of examples/forms, on fewer forms."""

import json
import runpy
import shutil
import subprocess
from unittest import mock

import pytest
from support.paths import COHORT, ROOT, shared
from support.training import Run, start_training


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A copy of the example's folder, with its forms and model made."""
    root = tmp_path_factory.mktemp("forms")
    folder = shutil.copytree(ROOT / "examples/forms", root / "examples/forms")
    for script, *arguments in (
        ["make_forms.py", root / "runs/forms", "--train", 160, "--test", 40],
        ["make_model.py", root / "runs/forms/model"],
    ):
        with mock.patch("sys.argv", [script, *map(str, arguments)]):
            runpy.run_path(str(folder / script), run_name="__main__")
    return folder


def report(*arguments):
    return json.loads(subprocess.check_output([COHORT, *arguments, "--json"]))


def test_the_tiny_model_learns_what_only_the_image_shows(example):
    job, forms = example / "job.yaml", example / "../../runs/forms"
    flags = ("--set", "eval.every_steps=0", "--set", "log_completions=true")
    for stage in (example / "sft.yaml", job):
        with start_training(stage, *flags) as process:
            process.wait(seconds=500)
    run = Run(forms / "tiny")
    before, warm = (line["reward"] for line in Run(forms / "warm-start").evaluations)
    start, after = (line["reward"] for line in run.evaluations)
    assert before < warm == start < after
    swapped = report(
        "eval", job, "--adapter", run.folder, "--set", f"eval.path={forms}/swapped.jsonl"
    )
    assert max(before, swapped["reward"]) < 0.4
    assert after > 0.7

    # The warm start's max_pixels leaves six tokens, the same for the sampler and the learner.
    placeholder = json.loads((forms / "model/config.json").read_text())["image_token_id"]
    assert {line["prompt_ids"].count(placeholder) for line in run.completions(1)} == {6}
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4


@pytest.mark.parametrize("job", ["qwen3-vl-8b.yaml", "qwen3-vl-8b-sft.yaml"])
def test_the_8b_job_fits_the_published_model(example, tmp_path, job):
    for file in shared("models/Qwen3-VL-8B-Instruct").iterdir():
        shutil.copy(file, tmp_path)
    shutil.copy(shared("models/Qwen3-0.6B/tokenizer.json"), tmp_path)
    checked = report("check", example / job, "--set", f"model={tmp_path}")
    assert checked["bad_rows"] == checked["eval"]["bad_rows"] == []
    assert checked["prompt_tokens"]["min"] > 950

"""The `cohort check` command."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import transformers
from PIL import Image
from support.data_driver import encoded, noise, write_jsonl
from support.paths import COHORT, shared
from torchvision.transforms.v2 import functional as tv

QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Total?"}]}]
GOOD = {"prompt": "Total?", "image": "a.png", "truth": {"total": "12"}}
PICTURE = noise(300, 170)


@pytest.fixture
def check(vision_model, tmp_path):
    shutil.copytree(
        vision_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    PICTURE.save(tmp_path / "a.png")

    def run(rows, *flags, **settings):
        write_jsonl(tmp_path / "train.jsonl", rows)
        job = {
            "model": "model",
            "dataset": {"path": "train.jsonl"},
            "rewards": [{"builtin": "exact_match", "column": "truth.total"}],
            "output_dir": "out",
            **settings,
        }
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        command = [COHORT, "check", tmp_path / "job.yaml", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        assert not (tmp_path / "out").exists()
        return result

    return run


@pytest.fixture(scope="module")
def processor(vision_model):
    return transformers.AutoProcessor.from_pretrained(vision_model)


@pytest.fixture(scope="module")
def rendered(processor):
    return processor.apply_chat_template(QUESTION, add_generation_prompt=True)


def test_token_counts_are_the_processors(check, processor, rendered):
    with_image = len(processor(text=[rendered], images=[PICTURE])["input_ids"][0])
    # Since some of the job's rows are chats, all are.
    text_only = [{"role": "user", "content": "Total?"}]
    text = processor.apply_chat_template(text_only, add_generation_prompt=True)
    without = len(processor.tokenizer(text).input_ids)
    result = check([GOOD, {**GOOD, "image": None}] * 100, "--json")
    assert result.returncode == 0
    report = json.loads(result.stdout)
    memory = report.pop("gpu_memory_bytes")
    assert memory["weights"] < memory["one_gpu"]
    assert report == {
        "rows": 200,
        "layout": "prompt",
        "unused_columns": [],
        "bad_rows": [],
        "images": 100,
        "prompt_tokens": {"min": without, "max": with_image, "total": 100 * (with_image + without)},
    }


def test_every_bad_row_is_reported_and_fails_the_check_unless_skipped(check):
    rows = [GOOD, {**GOOD, "image": "b.png"}, GOOD, {**GOOD, "truth": {}}, "text"]
    result = check(rows, "--json")
    assert result.returncode == 2
    assert "dataset has 3 bad rows" in result.stderr
    reasons = {bad["row"]: bad["reason"] for bad in json.loads(result.stdout)["bad_rows"]}
    assert list(reasons) == [1, 3, 4]
    assert "b.png" in reasons[1]
    assert "truth.total" in reasons[3]
    assert "not an object" in reasons[4]

    result = check(rows, "--set", "dataset.on_bad_row=skip")
    assert result.returncode == 0
    assert f"train.jsonl row 3 (line 4): {reasons[3]}\n" in result.stdout
    assert "dataset: 5 rows, 3 bad; 2 images" in result.stdout


def test_a_job_with_no_usable_row_fails_even_when_skipping(check):
    result = check([GOOD], "--set", "dataset.on_bad_row=skip", max_prompt_length=10)
    assert result.returncode == 2
    assert "no usable row" in result.stderr
    assert "train.jsonl has no rows" in check([]).stderr


def test_held_out_rows_are_checked_too(check, tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{**GOOD, "prompt": "Held out"}, {}])
    result = check([GOOD], "--json", eval={"path": "test.jsonl"})
    assert result.returncode == 2
    report = json.loads(result.stdout)
    assert (report["bad_rows"], report["eval"]["bad_rows"][0]["row"]) == ([], 1)
    assert check([GOOD], eval={"path": "test.jsonl", "max_rows": 1}).returncode == 0
    assert "Held out" in check([GOOD], "--show", "0", "--eval", eval={"path": "test.jsonl"}).stdout


def test_only_decoding_finds_damage_past_the_header(check, tmp_path):
    file = bytearray(encoded(PICTURE))
    file[1000:1010] = bytes(10)
    (tmp_path / "a.png").write_bytes(file)
    assert check([GOOD]).returncode == 0
    result = check([GOOD], "--decode")
    assert result.returncode == 2
    assert "the PNG file cannot be decoded" in result.stdout


def test_show_prints_the_prompt_and_saves_the_resized_image(check, processor, rendered, tmp_path):
    result = check([{}, GOOD], "--show", "1", "--save-images", tmp_path / "seen")
    assert (result.returncode, result.stdout) == (0, rendered + "\n")
    assert "288x160, and its placeholder stands for 45 tokens" in result.stderr
    saved = Image.open(tmp_path / "seen/row-1-image-1.png")
    resized = tv.resize(tv.pil_to_tensor(PICTURE), (160, 288), tv.InterpolationMode.BICUBIC)
    np.testing.assert_array_equal(saved, resized.permute(1, 2, 0))
    shown = json.loads(check([GOOD], "--show", "0", "--json").stdout)
    assert shown["token_ids"] == list(processor(text=[rendered], images=[PICTURE])["input_ids"][0])
    assert shown["columns"] == {"truth": {"total": "12"}}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--show", "1"], "there is no row 1"),
        (["--show", "0", "--eval"], "no eval.path"),
        (["--save-images", "seen"], "needs --show"),
        (["--set", "dataset.path=missing.jsonl"], "missing.jsonl"),
        (["--set", "lora.init_from=missing"], "lora.init_from"),
        (["--set", "rewards=[{python: 'missing.py:score'}]"], "missing.py"),
    ],
)
def test_wrong_input_gets_its_cause_and_exit_code_2(check, flags, words):
    result = check([GOOD], *flags)
    assert result.returncode == 2
    assert words in result.stderr


@pytest.mark.parametrize(
    ("name", "column", "count"),
    [
        ("gsm8k/train.jsonl", "question", 7473),
        ("gsm8k/test.jsonl", "question", 1319),
        ("gsm8k/example_model_solutions.jsonl", "question", 1319),
        ("math500/test.jsonl", "problem", 500),
        ("verl_parquet/math500.parquet", None, 500),
        ("verl_parquet/pi1_r128.parquet", None, 128),
        ("ms_swift/chatml.jsonl", None, 3),
        ("ms_swift/frozen_lake.jsonl", None, 128),
    ],
)
def test_every_row_of_the_public_datasets_becomes_a_prompt(check, name, column, count):
    dataset = {"path": str(shared(f"data/{name}")), "prompt_column": column or "prompt"}
    result = check([], "--json", dataset=dataset, rewards=[{"builtin": "regex", "pattern": "."}])
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["rows"], report["bad_rows"]) == (count, [])

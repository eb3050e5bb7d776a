"""Colocation and tensor parallelism, against one process and against transformers and PEFT."""

import re
import time

import psutil
import pytest
from support import quantized
from support.episodes import LOOK, write_episode_job
from support.job_service import cohort, finish, submit
from support.parity import assert_same_run, assert_step_matches, one_step, picture_rows
from support.reference import KEEP_GRADIENT, Policy, random_adapter, relative_error, saved_adapter
from support.reward_servers import wait_until
from support.tiny_models import FAMILIES, VISION_FAMILIES, tiny_model
from support.training import (
    ONE_PROCESS,
    QUESTIONS,
    Service,
    start_training,
    train,
    write_job,
    write_sft_job,
)

HELD_OUT = {"path": "rows.jsonl", "max_rows": 3, "temperature": 0, "every_steps": 2}
SETTINGS = {"max_steps": 4, "prompts_per_step": 5, "beta": 0.05, "top_k": 50, "top_p": 0.95}
SETTINGS |= {"lora": {"r": 4, "lora_alpha": 8, "lora_dropout": 0.2}, "eval": HELD_OUT}
# The model has two key-value heads.
LAYOUTS = {
    "colocated": (1, "--colocate", "--learners=3"),
    "colocated beside a worker": (1, "--colocate", "--learners=2", "--workers=1"),
    "2 ways, apart": (2,),
    "2 ways, two copies": (2, "--colocate", "--learners=2"),
    "4 ways": (4, "--colocate"),
}


def train_in(layout, folder, model, **settings):
    shards, *flags = LAYOUTS[layout]
    return train(
        write_job(folder, model, tensor_parallel_size=shards, **SETTINGS | settings), *flags
    )


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny):
    return train(write_job(tmp_path_factory.mktemp("alone"), tiny(), **SETTINGS), *ONE_PROCESS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_learns_as_one_process_does(tmp_path, tiny, alone, layout):
    run = train_in(layout, tmp_path, tiny())
    assert_same_run(run, alone)
    assert [e["reward"] for e in run.evaluations] == [e["reward"] for e in alone.evaluations]


def test_each_step_resumes_on_another_layout(tmp_path, tiny, alone):
    for step, layout in enumerate(["4 ways", "colocated", "2 ways, apart", "4 ways"], 1):
        run = train_in(layout, tmp_path, tiny(), max_steps=step)
    assert_same_run(run, alone)


# The others have no part that these lack.
QUICK_FAMILIES = ("qwen2", "qwen3_5_moe", "gemma4", "gemma4_moe")


@pytest.mark.parametrize(
    ("family", "shards"),
    [
        pytest.param(
            name, ways, marks=[] if name in QUICK_FAMILIES and ways == 4 else pytest.mark.slow
        )
        for name in FAMILIES
        for ways in (2, 4)
    ],
)
def test_a_split_step_matches_transformers(tmp_path, tiny, family, shards):
    settings, pixels = (
        {"tensor_parallel_size": shards, "gradient_checkpointing": "4" in family},
        None,
    )
    if family in VISION_FAMILIES:
        sizes = [[(67, 131)], [(97, 33), (150, 111)], []]
        settings["rows"], pixels, _ = picture_rows(tmp_path, tiny(family), sizes)
        settings["adapter"] = {"target_modules": "all-linear"} if "moe" not in family else None
    assert_step_matches(*one_step(tmp_path, tiny(family), "--colocate", **settings), pixels)


def test_an_adapted_tower_is_shared_out(tmp_path, tiny):
    rows, pixels, _ = picture_rows(tmp_path, tiny("qwen3_vl"), [[(67, 131)], [(97, 33), (50, 70)]])
    settings = {"adapter": {"target_modules": "all-linear"}, "tensor_parallel_size": 2}
    assert_step_matches(*one_step(tmp_path, tiny("qwen3_vl"), rows=rows, **settings), pixels)


@pytest.mark.parametrize("kind", ["nf4", "fp8", "int4", "on load", "on load, whole blocks"])
def test_quantised_weights_are_split(tmp_path, kind):
    """The cuts run through blocks of each format, but for the last."""
    shape = {
        "hidden_size": 128,
        "intermediate_size": 256 if "whole" in kind else 384,
        "head_dim": 64,
    }
    original = tiny_model("qwen3", tmp_path / "original", **shape)
    on_load = kind.startswith("on load")
    model, plain = getattr(quantized, "nf4" if on_load else kind)(original, tmp_path)
    start = random_adapter(original, tmp_path / "start")
    settings = {"max_steps": 1, "temperature": 0.7, "lora": {"init_from": start}}
    settings |= {"tensor_parallel_size": 4, "load_in_4bit": on_load or None, **KEEP_GRADIENT}
    run = train(write_job(tmp_path, original if on_load else model, **settings), "--colocate")
    assert_step_matches(run, Policy(plain, start), {})
    cohort("export", run.folder, tmp_path / "merged", "--merge")  # Which compares the fingerprint.


def test_episodes_a_teacher_and_answers_are_split(tmp_path, tiny, caller):
    answered = [row | {"completion": row["answer"]} for row in QUESTIONS]
    jobs = {
        "tools": lambda to: write_episode_job(to, caller(), LOOK, tools=["play.py:look"]),
        "teacher": lambda to: write_job(
            to, tiny(), teacher={"model": tiny("qwen2")}, eval=HELD_OUT
        ),
        "sft": lambda to: write_sft_job(to, tiny(), answered),
    }
    for name, write in jobs.items():
        whole = train(write(tmp_path / name), *ONE_PROCESS)
        split = train(write(tmp_path / f"{name}-2"), *ONE_PROCESS, "--set=tensor_parallel_size=2")
        assert [m["grad_norm"] for m in split.metrics] == pytest.approx(
            [m["grad_norm"] for m in whole.metrics], rel=1e-4
        )
        assert relative_error(*(saved_adapter(r.folder / "adapter") for r in (split, whole))) < 1e-4


@pytest.mark.parametrize("shards", [1, 2])
def test_beside_colocated_ranks_only_separate_workers_run_ahead(tmp_path, tiny, shards):
    settings = {
        "max_staleness": 2,
        "max_steps": 8,
        "tensor_parallel_size": shards,
        "eval": HELD_OUT,
    }
    for workers in (0, 1):
        job = write_job(tmp_path / str(workers), tiny(), **settings)
        samples = train(job, "--colocate", f"--workers={workers}").completions()
        assert [line["serial"] for line in samples if line["sample"] == 0] == list(range(32))
        lags = {line["step"] - 1 - line["policy_version"] for line in samples}
        assert {0} < lags <= {0, 1, 2} if workers else lags == {0}


def test_queued_groups_move_to_a_worker_that_has_room(tmp_path, tiny):
    """One worker is slowed to a fifth, and each can decode one group at a time."""
    settings = {"prompts_per_step": 12, "max_decode_batch": 4, "max_completion_length": 300}
    settings |= {"benchmark": {"completion_lengths": [300] * 4}, "max_steps": 1}
    with Service(tmp_path, "--min-workers=2", f"--model-dir={tiny()}", workers=2) as service:
        slow = psutil.Process(service.workers[0].pid)
        slow.suspend()
        job_id = submit(service, tiny(), **settings)
        while service.api.GetJob(id=job_id).step == 0:
            time.sleep(0.04)
            slow.resume()
            time.sleep(0.01)
            slow.suspend()
        slow.resume()
        assert len(finish(service, job_id).completions()) == 48

        def groups():
            counts = re.findall(r"worker_generated_tokens_total\{.*\} (\S+)", service.metrics())
            return sorted(float(count) / 1200 for count in counts)

        wait_until(lambda: sum(groups()) == 12)
        assert groups()[0] < 6


def test_a_shard_reads_little_more_than_its_part(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}
    model = tiny_model("qwen3", tmp_path / "model", **shape)
    job = write_job(tmp_path, model, max_steps=1000, tensor_parallel_size=4)
    with start_training(job, "--colocate") as process:
        process.wait_for(r"step +1/")
        read = [psutil.Process(pid).io_counters().read_chars for pid in process.children().values()]
    # A quarter of each tensor, and a quarter of the tensors whole for their checksums.
    assert sum(read) / len(read) < 0.6 * (model / "model.safetensors").stat().st_size

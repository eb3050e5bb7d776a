"""method: sft against transformers and PEFT, and through a job's whole life."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from support.answers import CONVERSATIONS, chat, encode, mean_loss
from support.job_service import finish, submit
from support.paths import COHORT
from support.reference import (
    KEEP_GRADIENT,
    Policy,
    random_adapter,
    relative_error,
    saved_adapter,
    saved_gradient,
)
from support.training import (
    ONE_PROCESS,
    QUESTIONS,
    Service,
    train,
    write_job,
    write_rows,
    write_sft_job,
)

HELD_OUT = {"path": "rows.jsonl", "every_steps": 1}
SUMS = [{"messages": chat(row["prompt"], row["answer"])} for row in QUESTIONS]


def assert_one_step_matches(folder, model, rows, batch, *flags, **settings):
    start = random_adapter(model, folder / "start")
    settings |= {"max_steps": 1, "prompts_per_step": len(rows), "eval": HELD_OUT, **KEEP_GRADIENT}
    run = train(write_sft_job(folder, model, rows, lora={"init_from": start}, **settings), *flags)
    policy = Policy(model, start)
    loss = mean_loss(policy, batch)
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert run.metrics[0]["completion_tokens"] == sum(
        (row["labels"] != -100).sum() for row in batch
    )
    ours, theirs = saved_gradient(run.checkpoint(1)), policy.gradient(loss)
    for name in theirs:
        assert relative_error({name: ours[name]}, {name: theirs[name]}) < 1e-4, name
    trained = mean_loss(Policy(model, run.folder / "adapter"), batch).item()
    assert [line["loss"] for line in run.evaluations] == pytest.approx(
        [loss.item(), trained], abs=1e-4
    )
    return run


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"temperature": 0.5}),  # Which is the sampler's alone.
        ("llama3", {"micro_batch_tokens": 40}),
        ("gemma2", {"gradient_checkpointing": True}),
    ],
)
def test_loss_and_gradient_with_several_answers(tmp_path, tiny_chat, family, settings):
    batch = [encode(tiny_chat(family), row["messages"]) for row in CONVERSATIONS]
    run = assert_one_step_matches(tmp_path, tiny_chat(family), CONVERSATIONS, batch, **settings)
    assert "generating" not in run.log


@pytest.mark.parametrize("learners", [1, 3])
def test_images_before_and_between_answers(tmp_path, tiny_chat, learners):
    model, random = tiny_chat("qwen3_vl"), np.random.default_rng(0)
    sizes = [(67, 131), (203, 45), (97, 33)]
    images = [Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    look = [{"type": "image"}, {"type": "text", "text": "What is the total?"}]
    rows = [
        {"messages": chat(look, "12", look, "It's 250."), "images": ["0.png", "1.png"]},
        {"messages": chat(look, "7"), "images": ["2.png"]},
        *CONVERSATIONS[:2],
    ]
    shown = [images[:2], images[2:], None, None]
    batch = [encode(model, row["messages"], own) for row, own in zip(rows, shown, strict=True)]
    assert_one_step_matches(tmp_path, model, rows, batch, "--learners", learners)


def test_three_ranks_learn_as_one_and_a_resumed_run_as_an_unbroken_one(tmp_path, tiny_chat):
    def run(name, *flags):
        settings = {"lora": {"r": 4, "lora_dropout": 0.1}, "prompts_per_step": 5, "max_steps": 4}
        job = write_sft_job(
            tmp_path / name, tiny_chat(), SUMS + CONVERSATIONS, eval=HELD_OUT, **settings
        )
        return train(job, *flags)

    one, three = run("one"), run("three", "--learners", 3)
    losses = [line["loss"] for line in one.metrics + one.evaluations]
    assert [line["loss"] for line in three.metrics + three.evaluations] == pytest.approx(
        losses, abs=1e-5
    )
    assert relative_error(*(saved_adapter(r.folder / "adapter") for r in (three, one))) < 1e-4
    run("broken", "--set=max_steps=2")
    resumed = run("broken")
    assert "resuming from step 2" in resumed.log
    assert resumed.adapter_bytes == one.adapter_bytes
    assert [line["loss"] for line in resumed.metrics + resumed.evaluations] == losses


def test_the_best_checkpoint_has_the_lowest_held_out_loss(tmp_path, tiny_chat):
    """The held-out answers are others, so their loss first falls and then rises."""
    write_rows(tmp_path / "test.jsonl", [{"messages": chat("What is 1 + 1?", "3")}])
    settings = {"max_steps": 12, "learning_rate": 0.02, "load_best_model_at_end": True}
    rows = [{"messages": chat("What is 1 + 1?", "2")}]
    job = write_sft_job(
        tmp_path, tiny_chat(), rows, eval={"path": "test.jsonl", "every_steps": 1}, **settings
    )
    run = train(job)
    best = min(run.evaluations, key=lambda line: line["loss"])
    assert 0 < best["step"] < 12
    assert f"the best held-out loss was at step {best['step']}" in run.log
    again = subprocess.check_output([COHORT, "eval", job, "--adapter", run.folder, "--json"])
    assert json.loads(again)["loss"] == pytest.approx(best["loss"], abs=1e-6)


@pytest.mark.parametrize("flags", [("--learners", 2), ("--workers", 1)], ids=["ranks", "a worker"])
def test_rewards_score_the_current_adapter_which_then_starts_grpo(tmp_path, tiny_chat, flags):
    rows = [{"messages": chat("Where?", "Oslo")}]
    settings = {"max_steps": 30, "learning_rate": 0.01, "rewards": [{"builtin": "exact_match"}]}
    held_out = {"path": "rows.jsonl", "every_steps": 0, "temperature": 0}
    job = write_sft_job(
        tmp_path, tiny_chat(), rows, eval=held_out, load_best_model_at_end=True, **settings
    )
    run = train(job, *flags)
    before, after = run.evaluations
    assert (before["reward"], after["reward"]) == (0, 1)
    assert after["loss"] < before["loss"]
    assert "the best held-out reward was at step 30" in run.log
    assert not (run.folder / "completions.jsonl").exists()

    settings |= {"max_steps": 1, "eval": held_out, "lora": {"init_from": run.folder / "adapter"}}
    grpo = train(write_job(tmp_path / "grpo", tiny_chat(), rows, **settings), *ONE_PROCESS)
    assert grpo.evaluations[0]["reward"] == 1


def test_a_service_needs_no_worker_for_it(tmp_path, tiny_chat):
    with Service(tmp_path, f"--model-dir={tiny_chat()}", workers=0) as service:
        write_rows(tmp_path / "test.jsonl", CONVERSATIONS)
        held_out = {"path": ["test.jsonl"]}
        job_id = submit(service, tiny_chat(), SUMS, method="sft", rewards=None, eval=held_out)
        run = finish(service, job_id)
        assert service.api.GetJob(id=job_id).loss == run.metrics[-1]["loss"]
        assert "held-out loss at step 2" in service.client("watch", job_id)
        (gauge,) = [
            line for line in service.metrics().splitlines() if line.startswith("cohort_eval_loss")
        ]
        assert float(gauge.split()[1]) == pytest.approx(run.evaluations[-1]["loss"])


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (
            SUMS * 20 + [{"messages": chat("a?")}],
            {"shuffle_dataset": False},
            "row 240 (line 241): the row has no target",
        ),
        (SUMS, {"method": "grpo"}, "the job has no rewards"),
        (SUMS, {"beta": 0.1}, "beta does nothing"),
        (SUMS, {"teacher": {"model": "x"}}, "teacher does nothing"),
        (SUMS, {"metric_for_best_model": "eval_reward"}, "has no held-out reward"),
        (SUMS, {"max_length": 1024}, "No row is cut"),
        (SUMS, {"max_prompt_length": 5}, "max_prompt_length is 5"),
    ],
)
def test_a_wrong_job_is_refused_before_the_weights_load(
    tmp_path, tiny_chat, rows, settings, message
):
    model = shutil.copytree(
        tiny_chat(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    log = train(write_sft_job(tmp_path, model, rows, max_steps=None, **settings), code=2).log
    assert message in log
    assert "loading" not in log


def test_bfloat16_stays_close(tmp_path, tiny_chat):
    run = train(write_sft_job(tmp_path, tiny_chat(), CONVERSATIONS, dtype="bfloat16", max_steps=1))
    with torch.no_grad():
        exact = mean_loss(
            Policy(tiny_chat()), [encode(tiny_chat(), r["messages"]) for r in CONVERSATIONS]
        )
    assert run.metrics[0]["loss"] == pytest.approx(exact.item(), rel=0.01)

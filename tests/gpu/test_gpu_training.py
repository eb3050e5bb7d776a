"""Whole jobs on a GPU: the numbers, the CUDA graphs, NCCL, and the 8B shape."""

import json
import math
import re
import subprocess

import pytest
import torch
from support.answers import CONVERSATIONS, encode, mean_loss
from support.episodes import LOOK, policy_gradient, write_episode_job
from support.learning import assert_learned, write_learnable_job
from support.parity import TEMPERATURE, assert_same_run, assert_step_matches, picture_rows
from support.paths import COHORT
from support.reference import (
    KEEP_GRADIENT,
    STEADY_ADAM,
    Policy,
    Step,
    largest_gap,
    random_adapter,
    relative_error,
    saved_gradient,
)
from support.training import QUESTIONS, Process, Run, train, write_job, write_sft_job

# Samples end at different times and cross pages of the cache, so the decode graph changes.
UNEVEN = {"benchmark": {"completion_lengths": [1, 7, 33, 70]}, "max_completion_length": 70}
LONG_PROMPTS = [{"prompt": "Read the form and answer with the number alone. " * 12}]


@pytest.mark.parametrize(
    ("family", "dtype", "kernels", "rows"),
    [
        ("qwen3", "float32", "fused", QUESTIONS),
        ("gemma2", "float32", "fused", QUESTIONS),
        ("gemma2", "float32", "reference", QUESTIONS),
        ("qwen3", "bfloat16", "fused", QUESTIONS),  # cuDNN on Hopper, or else flash attention.
        ("gemma3", "bfloat16", "fused", QUESTIONS),  # The same with a window.
        ("qwen2", "bfloat16", "fused", LONG_PROMPTS),  # Many keys for each token.
        ("gemma2", "bfloat16", "fused", QUESTIONS),  # The same with a soft-cap and a window.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_step_matches_transformers(tmp_path, tiny, cards, family, dtype, kernels, rows):
    model = tiny(family)
    start = random_adapter(model, tmp_path / "start")
    settings = {"dtype": dtype, "max_steps": 1, "lora": {"init_from": start}}
    job = write_job(tmp_path, model, rows, **settings, **UNEVEN, **KEEP_GRADIENT)
    run = train(job, *cards.one_process(), "--kernels", kernels, device=cards.device)

    policy, samples = Policy(model, start), run.completions()
    loss = Step(samples, {}, [policy.logprobs(sample) for sample in samples]).loss()
    # The reference is in float32, and bfloat16 keeps 8 bits of every weight and activation.
    gap, error = (1e-4, 1e-4) if dtype == "float32" else (0.1, 0.05)
    assert largest_gap(policy, samples) < gap
    assert relative_error(saved_gradient(run.checkpoint(1)), policy.gradient(loss)) < error


@pytest.mark.parametrize(
    "tuning",
    [
        "lora=separate,attention=flash,decode_steps=1",
        "lora=appended,attention=own",
        "keep_prompts=always",
        "keep_prompts=always,lora=separate",
    ],
)
def test_the_other_ways_match_transformers(tmp_path, tiny, cards, monkeypatch, tuning):
    monkeypatch.setenv("COHORT_TUNING", tuning)
    test_a_step_matches_transformers(tmp_path, tiny, cards, "qwen2", "bfloat16", "fused", QUESTIONS)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_a_supervised_step_matches_transformers(tmp_path, tiny_chat, cards, dtype, error):
    start = random_adapter(tiny_chat(), tmp_path / "start")
    settings = {"dtype": dtype, "max_steps": 1, "lora": {"init_from": start}, **KEEP_GRADIENT}
    job = write_sft_job(tmp_path, tiny_chat(), CONVERSATIONS, **settings)
    run = train(job, *cards.one_process(), device=cards.device)
    policy = Policy(tiny_chat(), start)
    loss = mean_loss(policy, [encode(tiny_chat(), row["messages"]) for row in CONVERSATIONS])
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=error)
    assert relative_error(saved_gradient(run.checkpoint(1)), policy.gradient(loss)) < error


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4", "gemma4_moe"])
def test_delta_net_experts_and_shared_keys_match_transformers(tmp_path, tiny, cards, family):
    test_a_step_matches_transformers(tmp_path, tiny, cards, family, "float32", "fused", QUESTIONS)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl", "gemma3_vision"])
def test_an_adapted_tower_matches_peft(tmp_path, tiny, cards, family):
    rows, pixels, _ = picture_rows(tmp_path, tiny(family), [[(67, 131)], [(97, 33), (150, 111)]])
    start = random_adapter(tiny(family), tmp_path / "start", target_modules="all-linear")
    settings = {"dtype": "float32", "max_steps": 1, "temperature": TEMPERATURE, **KEEP_GRADIENT}
    job = write_job(tmp_path, tiny(family), rows, lora={"init_from": start}, **settings)
    run = train(job, *cards.one_process(), device=cards.device)
    assert_step_matches(run, Policy(tiny(family), start), {}, pixels)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
@pytest.mark.parametrize("in_4_bits", [False, True])
def test_decoding_kernels_agree_with_the_learner(tmp_path, tiny, cards, family, in_4_bits):
    job = write_job(tmp_path, tiny(family), dtype="bfloat16", load_in_4bit=in_4_bits, **UNEVEN)
    for metrics in train(job, *cards.one_process(), device=cards.device).metrics:
        assert metrics["logprob_gap_exp"] < 1.05


def test_another_models_scores_match_transformers(tmp_path, tiny, cards):
    settings = {"dtype": "float32", "max_steps": 1, "teacher": {"model": tiny("qwen2")}}
    run = train(write_job(tmp_path, tiny(), **settings), *cards.one_process(), device=cards.device)
    student, teacher = Policy(tiny()), Policy(tiny("qwen2"))
    gaps = torch.cat([student.logprobs(s) - teacher.logprobs(s) for s in run.completions()])
    assert run.metrics[0]["teacher_kl"] == pytest.approx(gaps.mean().item(), abs=1e-4)


def test_4_bit_weights_have_the_values_that_a_cpu_gives_them(tmp_path, tiny, cards):
    job = write_job(tmp_path, tiny(), dtype="float32", max_steps=1, load_in_4bit=True, **UNEVEN)
    run = train(job, *cards.one_process(), "--set=learning_rate=1e-12", device=cards.device)
    subprocess.run([COHORT, "export", run.folder, tmp_path / "merged", "--merge"], check=True)
    assert largest_gap(Policy(tmp_path / "merged"), run.completions()) < 1e-4


def test_episodes_go_on_from_their_cache_and_match_peft(tmp_path, caller, cards):
    start = random_adapter(caller(), tmp_path / "start")
    settings = {"dtype": "float32", "lora": {"init_from": start}, "tools": ["play.py:look"]}
    job = write_episode_job(tmp_path, caller(), LOOK, **settings, **KEEP_GRADIENT)
    run = train(job, *cards.one_process(), device=cards.device)
    assert run.metrics[0]["episodes/turns"] > 1
    theirs = policy_gradient(Policy(caller(), start), run.completions())
    assert relative_error(saved_gradient(run.checkpoint(1)), theirs) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_sampler_and_learner_agree_in_bfloat16(tmp_path, deep, cards, family):
    """The temperature sharpens the random model to a trained one's entropy of about 1 nat."""
    start = random_adapter(deep(family), tmp_path / "start", size=0.02)
    settings = {"dtype": "bfloat16", "temperature": 0.17, "lora": {"init_from": start}}
    length, steps = (200, 3) if cards.count else (8, 1)
    settings |= {"benchmark": {"completion_lengths": [length] * 4}, "max_completion_length": length}
    job = write_job(tmp_path, deep(family), learning_rate=1e-4, max_steps=steps, **settings)
    for metrics in train(job, *cards.one_process(), device=cards.device).metrics:
        assert 0.5 < metrics["entropy"] < 1.5
        assert metrics["logprob_gap_exp"] < 1.05


@pytest.mark.parametrize("learners", [0, 2], ids=["one process", "two ranks and a worker"])
def test_reward_rises(tmp_path, tiny, cards, learners):
    job = write_learnable_job(tmp_path, tiny(), dtype="bfloat16", max_staleness=1)
    flags = cards.place(learners, 1) if learners else cards.one_process()
    nccl_logs = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(tmp_path / "nccl.%p")}
    run = train(job, *flags, device=cards.device, env=nccl_logs)
    assert_learned(run)
    assert "dropped" not in run.log

    if cards.count and learners:
        # Each rank is in the all-reduce, and one of them also has a communicator with the worker.
        logs = [log.read_text() for log in tmp_path.glob("nccl.*")]
        joined = [set(re.findall(r"comm (\S+) rank \d nranks 2 .*Init COMPLETE", x)) for x in logs]
        assert sorted(len(communicators) for communicators in joined if communicators) == [1, 1, 2]


@pytest.mark.parametrize("shards", [1, 2], ids=["colocated", "split"])
def test_two_processes_sample_and_learn_as_one_does(tmp_path, tiny, cards, shards):
    def run(name, *flags, **settings):
        job = write_job(tmp_path / name, tiny(), dtype="float32", **UNEVEN, **settings)
        return train(job, *flags, device=cards.device)

    two = cards.place(2, 0)[:2] if cards.count else ["--learners", 2 // shards, "--workers", 0]
    both = run("two", "--colocate", *two, tensor_parallel_size=shards)
    assert_same_run(both, run("one", *cards.one_process()))


def test_the_jobs_of_a_sweep_share_batches_and_end_as_they_do_alone(tmp_path, tiny, cards):
    job = write_job(tmp_path, tiny(), dtype="float32", **UNEVEN, **STEADY_ADAM)
    for name, at_once in [("together", 3), ("apart", 1)]:
        flags = ["--sweep=lora.r=2,4,16", f"--max-concurrent-jobs={at_once}"]
        train(job, *flags, f"--set=output_dir={name}", *cards.one_process(), device=cards.device)
    for name in ("lora.r=2", "lora.r=4", "lora.r=16"):
        assert_same_run(Run(tmp_path / "together" / name), Run(tmp_path / "apart" / name))


def test_a_cache_that_preempts_changes_no_token(tmp_path, tiny, cards):
    def tokens(name, **settings):
        job = write_job(tmp_path / name, tiny(), dtype="float32", max_steps=1, **UNEVEN, **settings)
        run = train(job, *cards.one_process(), device=cards.device)
        return [sample["completion_ids"] for sample in run.completions()]

    assert tokens("tight", kv_cache_tokens=256) == tokens("roomy")


@pytest.mark.timeout(1800)
def test_the_8b_vision_shape_trains_in_24_gib_a_process(tmp_path, cards):
    limit = 24
    if cards.count:
        smallest = min(torch.cuda.get_device_properties(i).total_memory for i in range(cards.count))
        # A CUDA context, its libraries and NCCL take up to 2 GiB outside the limit.
        if smallest < math.ceil(3 / cards.count) * (limit + 2) * 2**30:
            pytest.skip(f"the GPUs do not hold three processes of {limit} GiB")
    workload = ["forms"] if cards.count else ["small", "--set=prompts_per_step=2"]
    flags = ["--device", cards.device, *cards.place(2, 1), "--gpu-memory-gib", limit]
    with Process(
        tmp_path / "log", "bench", *workload, *flags, "--warmup=0", "--steps=2", "--json"
    ) as process:
        result = json.loads(re.search(r"^\{.*", process.wait(seconds=1700), re.MULTILINE)[0])
    assert min(result["rollout_s"], result["learn_s"]) > 0
    assert result["logprob_gap"] < 0.2
    assert result["peak_gpu_gib"] <= limit
    assert result["peak_gpu_gib"] > 16 or not cards.count

"""Several processes, streams and jobs on GPUs learn what one does."""

import json
import math
import re

import pytest
import torch
from support.gpu_parity import UNEVEN, check_step
from support.learning import assert_learned, write_learnable_job
from support.parity import assert_same_run, picture_rows
from support.paths import BUILD
from support.reference import STEADY_ADAM, Policy, largest_gap
from support.sim_gpu import GIB
from support.training import Run, write_job

# Learner processes, worker processes, and shards.
PLACEMENTS = {
    "apart": (1, 1, 1),
    "two ranks and a worker": (2, 1, 1),
    "one rank and two workers": (1, 2, 1),
    "colocated": (3, 0, 1),
    "two shards": (2, 0, 2),
    "two shards, apart": (2, 2, 2),
    "two copies of two shards": (4, 0, 2),
    "four shards": (4, 0, 4),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_placement_matches_transformers(tmp_path, tiny, gpus, placement):
    learners, workers, shards = PLACEMENTS[placement]
    cards = gpus(learners + workers)
    flags = cards.place(learners, workers)
    check_step(cards, tmp_path, tiny(), "float32", *flags, tensor_parallel_size=shards)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen2", "bfloat16"), ("qwen3_5_moe", "float32"), ("gemma4", "float32")],
)
def test_four_shards_of_other_families(tmp_path, tiny, gpus, family, dtype):
    cards, settings = gpus(4), {"tensor_parallel_size": 4}
    if family == "qwen3_5_moe":
        settings["rows"], settings["pixels"], _ = picture_rows(
            tmp_path, tiny(family), [[(67, 131)], []]
        )
    check_step(cards, tmp_path, tiny(family), dtype, *cards.place(4), **settings)


def test_steps_over_nccl_are_those_of_a_cpu(tmp_path, tiny, gpus):
    """With dropout, a reference and two iterations, whose CPU runs are held against PEFT."""
    settings = {"dtype": "float32", "beta": 0.05, "num_iterations": 2, "top_k": 50, "top_p": 0.95}
    settings |= {"lora": {"r": 4, "lora_dropout": 0.2}, **STEADY_ADAM}
    jobs = [write_job(tmp_path / name, tiny(), **settings) for name in ("gpu", "cpu")]
    cards = gpus(3)
    on_cpu = cards.train(jobs[1], "--workers=0", device="cpu")
    assert_same_run(cards.train(jobs[0], *cards.place(2, 1), device="cuda"), on_cpu)


def test_a_sampler_that_runs_ahead_on_its_own_stream(tmp_path, tiny, gpus):
    """No step moves the adapter, so the policy is known whichever version drew a token."""
    rows, pixels, _ = picture_rows(tmp_path, tiny("qwen3_vl"), [[(67, 131)], [(97, 33)]] * 2)
    settings = {"dtype": "float32", "max_staleness": 1, "max_steps": 3, "learning_rate": 1e-12}
    job = write_job(tmp_path, tiny("qwen3_vl"), rows, prompts_per_step=2, **settings)
    run, policy = gpus().train(job, device="cuda"), Policy(tiny("qwen3_vl"))
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
    for sample in run.completions():
        theirs = policy.logprobs(sample, pixels=pixels[sample["row"]])
        assert sample["logprobs"] == pytest.approx(theirs.tolist(), abs=1e-4)


def test_an_images_features_pass_between_streams(gpus):
    ran = gpus().run("--gtest_filter=ImageEncoder.*", program=BUILD / "test/rollout_test")
    assert "[  PASSED  ] 1 test" in ran.stdout


def test_a_resumed_run_is_the_unbroken_one(tmp_path, tiny, gpus):
    settings = {"dtype": "float32", "lr_scheduler_type": "constant", "prompts_per_step": 2}
    whole, broken = (write_job(tmp_path / name, tiny(), **settings) for name in ("whole", "broken"))
    first = gpus().train(broken, "--set=max_steps=1", device="cuda")
    policy = Policy(tiny(), first.folder / "adapter")
    resumed = gpus().train(broken, device="cuda")
    assert largest_gap(policy, resumed.completions(2)) < 1e-4
    assert_same_run(resumed, gpus().train(whole, device="cuda"))


def test_the_jobs_of_a_sweep_share_batches_and_match_peft(tmp_path, tiny, gpus):
    settings = {"dtype": "float32", "prompts_per_step": 2, "save_steps": 1, "learning_rate": 0.01}
    job = write_job(tmp_path, tiny(), **settings, **UNEVEN, **STEADY_ADAM)
    sweep = "--sweep=lora.r=2,4,16"
    gpus().train(job, sweep, "--set=output_dir=together", device="cuda")
    alone = ["--max-concurrent-jobs=1", "--set=output_dir=apart", "--workers=0"]
    gpus().train(job, sweep, *alone, device="cpu")
    for name in ("lora.r=2", "lora.r=4", "lora.r=16"):
        run = Run(tmp_path / "together" / name)
        assert largest_gap(Policy(tiny(), run.checkpoint(1)), run.completions(2)) < 1e-4
        assert_same_run(run, Run(tmp_path / "apart" / name))


@pytest.mark.parametrize("learners", [0, 2], ids=["one process", "two ranks and a worker"])
def test_reward_rises(tmp_path, tiny, gpus, learners):
    job = write_learnable_job(tmp_path, tiny(), dtype="bfloat16", max_staleness=1)
    cards = gpus(learners + 1, NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(tmp_path / "nccl.%p"))
    run = cards.train(job, *(cards.place(learners, 1) if learners else []), device="cuda")
    assert_learned(run)
    assert "dropped" not in run.log

    if torch.cuda.is_available() and learners:
        # Each rank is in the all-reduce, and one of them also has a communicator with the worker.
        logs = [log.read_text() for log in tmp_path.glob("nccl.*")]
        joined = [set(re.findall(r"comm (\S+) rank \d nranks 2 .*Init COMPLETE", x)) for x in logs]
        assert sorted(len(communicators) for communicators in joined if communicators) == [1, 1, 2]


@pytest.mark.timeout(1800)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a real GPU computes at this size")
def test_the_8b_vision_shape_trains_in_24_gib_a_process(gpus):
    cards, limit = gpus(3), 24
    smallest = min(torch.cuda.get_device_properties(i).total_memory for i in range(cards.count))
    # A CUDA context, its libraries and NCCL take up to 2 GiB outside the limit.
    if smallest < math.ceil(3 / cards.count) * (limit + 2) * GIB:
        pytest.skip(f"the GPUs do not hold three processes of {limit} GiB")
    flags = [*cards.place(2, 1), "--gpu-memory-gib", limit, "--warmup=0", "--steps=2", "--json"]
    result = json.loads(cards.run("bench", "forms", *flags).stdout)
    assert min(result["rollout_s"], result["learn_s"]) > 0
    assert result["logprob_gap"] < 0.2
    assert 16 < result["peak_gpu_gib"] <= limit

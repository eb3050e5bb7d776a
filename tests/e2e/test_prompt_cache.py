"""A learner that reads the sampler's products of a prompt learns what it would without them."""

import pytest
from support.episodes import LOOK, policy_gradient, write_episode_job
from support.parity import assert_same_run, assert_step_matches, one_step, picture_rows
from support.reference import (
    KEEP_GRADIENT,
    STEADY_ADAM,
    Policy,
    random_adapter,
    relative_error,
    saved_gradient,
)
from support.tiny_models import TEXT_FAMILIES, VISION_FAMILIES
from support.training import ONE_PROCESS, train, write_job, write_rows


def kept(run):
    return [line["kept_prompt_tokens"] for line in run.metrics]


def prefixes(run):
    return [len(s["prompt_ids"]) - 1 for s in run.completions() if s["sample"] == 0]


def long_rows(count):
    """Their lengths differ, so a spread by length alone parts groups from their samplers."""
    # Each sign is a token. With a single sign, the gradients of queries and keys cancel to noise.
    signs = "~^|#@%&" * 40
    return [{"prompt": signs[: 201 + 10 * (row % 4)] + "!" * (row // 4)} for row in range(count)]


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_step_matches_transformers(tmp_path, tiny, family):
    run, policy, job = one_step(tmp_path, tiny(family), *ONE_PROCESS, rows=long_rows(3))
    assert kept(run) == [0 if "moe" in family else sum(prefixes(run))]
    assert_step_matches(run, policy, job)


@pytest.mark.parametrize("family", [f for f in VISION_FAMILIES if "moe" not in f])
def test_prompts_that_differ_only_in_their_images_are_told_apart(tmp_path, tiny, family):
    rows, pixels, prompts = picture_rows(tmp_path, tiny(family), [[(67, 131)]] * 2, repeats=30)
    assert prompts[0] == prompts[1]
    adapter = {"target_modules": "all-linear"}
    run, policy, job = one_step(tmp_path, tiny(family), *ONE_PROCESS, rows=rows, adapter=adapter)
    assert kept(run) == [sum(prefixes(run))]
    assert_step_matches(run, policy, job, pixels)


def test_only_long_prompts_are_kept_and_only_while_there_is_room(tmp_path, tiny):
    """The cache is sized by the mean of the first step's prompts, and the second's are longer."""
    rows = [{"prompt": f"{row}" + "~" * n} for row, n in enumerate([400, 20, 400, 400, 400, 400])]
    settings = {"prompts_per_step": 3, "shuffle_dataset": False}
    run = train(write_job(tmp_path, tiny(), rows, **settings), *ONE_PROCESS)
    assert prefixes(run) == [400, 20, 400, 400, 400, 400]
    assert kept(run) == [800, 800]
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4


def test_an_evaluation_leaves_the_room_to_the_next_step(tmp_path, tiny):
    rows = long_rows(8)
    write_rows(tmp_path / "held_out.jsonl", rows[4:])
    job = write_job(tmp_path, tiny(), rows[:4], eval={"path": "held_out.jsonl"})
    run = train(job, *ONE_PROCESS)
    assert run.evaluations[0]["step"] == 0
    assert kept(run) == [860, 860]


@pytest.mark.parametrize(
    ("flags", "settings", "tokens"),
    [
        (ONE_PROCESS, {"num_iterations": 2, "beta": 0.1}, 860),
        (ONE_PROCESS, {"gradient_checkpointing": True, "micro_batch_tokens": 1}, 4 * 860),
        (ONE_PROCESS, {"load_in_4bit": True, "kv_cache_tokens": 320}, 860),
        (ONE_PROCESS, {"lora": {"r": 4, "target_modules": ["v_proj"]}}, 860),
        (("--colocate", "--learners", 2), {}, 860),
        (("--colocate", "--learners", 1), {"tensor_parallel_size": 2}, 860),
    ],
    ids=["iterations", "split groups", "4 bits", "one module", "colocated", "shards"],
)
def test_each_step_reads_only_its_own_adapters_products(tmp_path, tiny, flags, settings, tokens):
    """Every step has the same prompts and a large update, so older products would show."""
    lengths = {"benchmark": {"completion_lengths": [3, 8, 13, 16]}}
    settings = {"max_steps": 3, "learning_rate": 0.01, **STEADY_ADAM, **lengths, **settings}
    run = train(write_job(tmp_path / "kept", tiny("qwen2"), long_rows(4), **settings), *flags)
    again = write_job(tmp_path / "again", tiny("qwen2"), long_rows(4), **settings)
    again = train(again, "--workers=1")  # A worker of its own keeps nothing.
    assert kept(run) == [tokens] * 3
    assert kept(again) == [0] * 3
    assert_same_run(run, again)


@pytest.mark.parametrize(
    "settings",
    [{"lora": {"r": 4, "lora_dropout": 0.1}}, {"max_staleness": 1}],
    ids=["dropout", "running ahead"],
)
def test_nothing_is_kept_where_the_two_passes_differ(tmp_path, tiny, settings):
    run = train(write_job(tmp_path, tiny(), long_rows(4), **settings), *ONE_PROCESS)
    assert kept(run) == [0, 0]


def test_the_prompt_of_episodes_is_kept(tmp_path, caller):
    start = random_adapter(caller(), tmp_path / "start")
    settings = {"lora": {"init_from": start}, "tools": ["play.py:look"], **KEEP_GRADIENT}
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in long_rows(4)]
    run = train(write_episode_job(tmp_path, caller(), LOOK, rows, **settings), *ONE_PROCESS)
    assert run.metrics[0]["episodes/turns"] > 1
    assert kept(run) == [sum(prefixes(run))]
    theirs = policy_gradient(Policy(caller(), start), run.completions())
    assert relative_error(saved_gradient(run.checkpoint(1)), theirs) < 1e-4

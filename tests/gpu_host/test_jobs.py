"""Whole jobs through the CUDA host code. They run without values, and are judged by counts."""

import json

import pytest
from PIL import Image
from support.episodes import write_episode_job
from support.gpu_parity import UNEVEN
from support.reference import random_adapter
from support.sim_gpu import DryGpus
from support.tiny_models import FAMILIES, VISION_FAMILIES, tiny_model
from support.training import QUESTIONS, write_job, write_sft_job


def picture_rows(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for row in range(count):
        Image.new("RGB", (128, 96), (row, 0, 0)).save(folder / f"{row}.png")
    question = [{"role": "user", "content": "What is this?"}]
    return [{"prompt": question, "image": f"{row}.png"} for row in range(count)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_evaluates(tmp_path, tiny, family):
    rows = picture_rows(tmp_path, 8) if family in VISION_FAMILIES else QUESTIONS
    held_out = {"path": "rows.jsonl", "num_generations": 2, "top_p": 0.9}
    job = write_job(tmp_path, tiny(family), rows, eval=held_out, max_staleness=1, **UNEVEN)
    cards = DryGpus(tmp_path / "cards")
    run = cards.train(job)
    assert [line["step"] for line in run.metrics] == [1, 2]
    assert len(run.evaluations) == 2
    assert cards.counts["graph_launches"] > 50
    assert cards.launches_of("NormBackwardKernel") > 0
    assert (cards.launches_of("DeltaStateKernel") > 0) == ("qwen3_5" in family)
    assert (cards.launches_of("ProductKernel") > 0) == ("moe" in family)


@pytest.mark.parametrize(
    ("family", "card", "settings"),
    [
        ("qwen3_5_moe", "90:79", {}),
        ("qwen3_5_moe", "89:23.6", {"load_in_4bit": True}),
        ("qwen2_5_vl", "86:23.6", {"dtype": "float32"}),
        ("gemma3_vision", "90:79", {}),
    ],
)
def test_a_tower_trains(tmp_path, tiny, family, card, settings):
    lora = {"target_modules": "all-linear"}
    job = write_job(tmp_path, tiny(family), picture_rows(tmp_path, 8), lora=lora, **settings)
    assert len(DryGpus(tmp_path / "cards", card).train(job).metrics) == 2


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"dtype": "float32"}, []),
        ({"lora": {"r": 3, "lora_dropout": 0.1}, "beta": 0.1, "num_iterations": 2}, []),
        ({"lora": {"target_modules": ["v_proj"]}, "gradient_checkpointing": True}, []),
        ({"kv_cache_tokens": 256}, []),
        ({"load_in_4bit": True}, []),
        ({}, ["--kernels", "reference"]),
    ],
    ids=["float32", "dropout", "recompute", "preemption", "4 bits", "twins"],
)
def test_other_paths_train(tmp_path, tiny, settings, flags):
    cards = DryGpus(tmp_path / "cards")
    run = cards.train(write_job(tmp_path, tiny(), **UNEVEN, **settings), *flags)
    assert len(run.metrics) == 2
    assert (cards.launches_of("cohort::kernels") == 0) == ("reference" in flags)
    assert (cards.launches_of("DequantizeKernel") > 0) == ("load_in_4bit" in settings)


@pytest.mark.parametrize("rewards", [None, [{"builtin": "random"}]], ids=["loss", "and rewards"])
def test_every_card_learns_under_sft(tmp_path, tiny_chat, rewards):
    rows = [row | {"completion": "A picture."} for row in picture_rows(tmp_path, 8)]
    job = write_sft_job(
        tmp_path, tiny_chat("qwen3_vl"), rows, rewards=rewards, eval={"path": "rows.jsonl"}
    )
    run = DryGpus(tmp_path / "cards", "86:23.6", "86:23.6").train(job)
    assert "learning on cuda:0, cuda:1" in run.log
    assert ("generating in the same process" in run.log) == bool(rewards)
    assert [("reward" in line, "loss" in line) for line in run.evaluations] == [
        (bool(rewards), True)
    ] * 2


@pytest.mark.parametrize("family", ["qwen3", "qwen2"], ids=["the same base", "another model"])
def test_a_teacher_scores_on_several_cards(tmp_path, tiny, family):
    teacher = {"model": tiny(family), "adapter": random_adapter(tiny(family), tmp_path / "teacher")}
    job = write_job(tmp_path, tiny(), teacher=teacher, eval={"path": "rows.jsonl"}, **UNEVEN)
    run = DryGpus(tmp_path / "cards", *["86:23.6"] * 3).train(job, "--learners", 2)
    assert all("teacher_kl" in line for line in run.metrics)
    assert len(run.evaluations) == 2


@pytest.mark.parametrize("count", [1, 3])
def test_episodes_with_images_and_forks_train(tmp_path, tiny, count):
    """With a cache so small that waiting episodes lose their pages."""
    code = """
        import base64, pathlib, random
        import httpx

        PICTURE = base64.b64encode((pathlib.Path(__file__).parent / "0.png").read_bytes()).decode()

        def run(base_url, api_key, prompt, **row):
            shown = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + PICTURE}}
            for kept, content in [(1, "Go on."), (3, [shown]), (3, "Or else?"), (0, "")]:
                reply = httpx.post(
                    base_url + "/chat/completions",
                    json={"messages": prompt, "max_tokens": 9},
                    headers={"Authorization": "Bearer " + api_key},
                    timeout=60,
                )
                answer = reply.json()["choices"][0]["message"]
                prompt = [*prompt, answer][: kept + 1] + [{"role": "user", "content": content}]
            return random.random()
    """
    picture_rows(tmp_path, 1)
    settings = {"agent": {"python": "play.py:run", "processes": 1}, "rewards": None, "max_steps": 2}
    settings |= {"max_prompt_length": 100, "max_completion_length": 150, "kv_cache_tokens": 640}
    job = write_episode_job(tmp_path, tiny("qwen3_vl"), code, max_staleness=1, **settings)
    cards = DryGpus(tmp_path / "cards", *["86:23.6"] * count)
    for line in cards.train(job).metrics:
        assert (line["episodes/turns"], line["episodes/branches"]) == (4, 2)
        assert line["episodes/ended/answer"] == 1
        assert line["episodes/prefilled_tokens"] > line["episodes/new_tokens"]
    assert cards.launches_of("NormBackwardKernel") > 0


def test_a_run_resumes_and_its_adapter_is_evaluated(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), eval={"path": "rows.jsonl"}, lr_scheduler_type="constant")
    DryGpus(tmp_path / "first").train(job)
    run = DryGpus(tmp_path / "second").train(job, "--set", "max_steps=3")
    assert [line["step"] for line in run.metrics] == [1, 2, 3]
    result = DryGpus(tmp_path / "third").run("eval", job, "--adapter", run.folder, "--json")
    assert "reward" in json.loads(result.stdout)


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        (2, ["--workers", 1]),
        (2, ["--colocate"]),
        (3, ["--colocate", "--workers", 1]),
        (4, ["--workers", 1, "--set=tensor_parallel_size=2"]),
        (4, ["--colocate", "--workers", 1, "--set=tensor_parallel_size=2"]),
        (4, ["--learners", 2, "--workers", 2]),
        (4, ["--learners", 1, "--workers", 3]),
        (1, ["--learner-gpus", "0", "--rollout-gpus", "0"]),
    ],
    ids=[
        "two cards",
        "colocated",
        "colocated beside a worker",
        "split",
        "split and colocated",
        "two of each",
        "one rank sends to three",
        "two processes on a card",
    ],
)
def test_several_processes_keep_one_order_of_nccl_calls(tmp_path, tiny, count, flags):
    cards = DryGpus(tmp_path / "cards", *["89:23.6"] * count)
    run = cards.train(write_job(tmp_path, tiny(), max_staleness=1, max_steps=3, **UNEVEN), *flags)
    assert len(run.metrics) == 3
    assert "dropped" not in run.log
    assert cards.counts["nccl_calls"] >= 4
    assert all(cards.peak_bytes(card) > 0 for card in range(count))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_5_moe", {"top_k": 9}), ("gemma4_moe", {"load_in_4bit": True}), ("qwen3_vl", {})],
)
def test_a_split_model_decodes_in_graphs(tmp_path, tiny, family, settings):
    rows = picture_rows(tmp_path, 8) if family in VISION_FAMILIES else QUESTIONS
    job = write_job(tmp_path, tiny(family), rows, tensor_parallel_size=2, **settings, **UNEVEN)
    cards = DryGpus(tmp_path / "cards", "90:79", "90:79")
    assert len(cards.train(job).metrics) == 2
    assert cards.counts["graph_launches"] > 50
    assert cards.counts["nccl_calls"] > 4 * cards.counts["graph_launches"]


def test_the_host_waits_for_few_decode_steps_and_graphs_are_kept(tmp_path, tiny):
    settings = {"benchmark": {"completion_lengths": [400] * 4}, "max_completion_length": 400}
    counts = []
    for steps in (1, 3):
        cards = DryGpus(tmp_path / f"cards-{steps}")
        cards.train(write_job(tmp_path / str(steps), tiny(), max_steps=steps, **settings))
        counts.append(cards.counts)
    later = counts[1] - counts[0]
    assert later["graph_launches"] == 2 * 400
    assert later["graphs"] == 0
    assert later["host_waits"] < 2 * 400 / 5


@pytest.mark.parametrize(
    ("count", "flags", "settings"),
    [(1, [], {}), (1, [], {"load_in_4bit": True}), (3, ["--learners=2", "--workers=1"], {})],
    ids=["in turns", "in 4 bits", "over NCCL"],
)
def test_the_jobs_of_a_sweep_decode_in_the_same_graphs(tmp_path, tiny, count, flags, settings):
    job = write_job(tmp_path, tiny(), max_steps=3, **UNEVEN, **settings)
    cards = DryGpus(tmp_path / "cards", *["89:23.6"] * count)
    log = cards.train(job, "--sweep=lora.r=2,4,8,32", *flags).log
    assert log.count("step 3/3") == 4 and "dropped" not in log
    # A separate worker is killed at the end, and leaves no counts.
    assert cards.counts["nccl_calls"] > 24 if count > 1 else cards.launches_of("LowRankKernel") > 0


def test_the_tower_runs_once_for_each_image(tmp_path, tiny):
    rows = picture_rows(tmp_path, 8)
    settings = {"num_iterations": 2, "micro_batch_tokens": 100, "kv_cache_tokens": 256}
    cards = DryGpus(tmp_path / "cards")
    cards.train(write_job(tmp_path, tiny("qwen3_vl"), rows, **settings, **UNEVEN))
    assert cards.launches_of("upsample_bilinear2d") == len(rows)


@pytest.mark.parametrize("count", [1, 2], ids=["one card", "colocated"])
def test_a_prompt_is_learned_from_its_products_on_the_card_that_sampled_it(tmp_path, count):
    question = {"prompt": [{"role": "user", "content": "~" * 520}]}
    rows = [row | question for row in picture_rows(tmp_path, 8)]
    model = tiny_model("qwen3_vl", tmp_path / "model", intermediate_size=1024)
    cards = DryGpus(tmp_path / "cards", *["86:23.6"] * count)
    run = cards.train(write_job(tmp_path, model, rows, **UNEVEN), "--colocate")
    prefix = len(run.completions()[0]["prompt_ids"]) - 1
    assert [line["kept_prompt_tokens"] for line in run.metrics] == [4 * prefix] * 2


def test_more_than_a_thousand_samples_decode_at_once(tmp_path, tiny):
    settings = {"benchmark": {"completion_lengths": [4] * 128}, "max_completion_length": 4}
    job = write_job(
        tmp_path, tiny(), max_steps=1, prompts_per_step=12, num_generations=128, **settings
    )
    cards = DryGpus(tmp_path / "cards")
    cards.train(job)
    assert cards.launches_of("SampleKernel") == 4


def test_an_old_display_card_is_left_out(tmp_path, tiny):
    job = write_job(tmp_path, tiny())
    run = DryGpus(tmp_path / "cards", "61:2", "86:23.6", "86:23.6").train(job)
    assert "GPU 0 (Simulated 61) is too old, and is left out" in run.log
    assert "learning on cuda:1, cuda:2; generating in the same processes" in run.log
    assert "2 colocated learners: a step is predicted to take" in run.log
    assert "Use an Ampere card" not in run.log
    alone = DryGpus(tmp_path / "alone", "61:2").train(job, code=2)
    assert "Ampere" in alone.log


@pytest.mark.parametrize("kernel", ["RotaryKernel", "SampleKernel", "NormBackwardKernel"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_fault_on_the_card_exits_with_its_cause(tmp_path, tiny, kernel, count):
    cards = DryGpus(tmp_path / "cards", *["86:23.6"] * count, SIM_GPU_FAULT=kernel)
    run = cards.train(write_job(tmp_path, tiny()), code=1)
    assert "illegal memory access" in run.log
    assert "signal" not in run.log

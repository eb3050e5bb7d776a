"""The memory plan against what the CUDA host code allocates, on models of real sizes."""

import json
import math
import os
import random
import subprocess

import pytest
from PIL import Image
from support.paths import COHORT
from support.sim_gpu import GIB, DryGpus
from support.training import write_job, write_sft_job

# The plan sets this aside for the libraries' code, which a simulated card does not load.
LIBRARY_BYTES = GIB // 2
FIRST_PLAIN_TOKEN = 0x40000 + 5


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """The folders of the benchmarks' models, which have a config and a tokenizer but no weights."""
    folder = tmp_path_factory.mktemp("shapes")
    for workload in ("math", "forms"):
        command = [
            COHORT,
            "bench",
            workload,
            "--steps=0",
            "--warmup=0",
            "--keep",
            folder / workload,
        ]
        subprocess.run(command, check=True)
    return {workload: folder / workload / "model" for workload in ("math", "forms")}


def reshaped(model, folder, **changes):
    folder.mkdir(parents=True)
    for file in model.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    config = json.loads((model / "config.json").read_text())
    config.get("text_config", config).update(changes)
    if "vision_config" in config:
        config["vision_config"]["out_hidden_size"] = config["text_config"]["hidden_size"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def text(tokens):
    return chr(FIRST_PLAIN_TOKEN) * tokens


def picture_row(folder, name, size):
    Image.new("RGB", size, (name, 0, 0)).save(folder / f"{name}.png")
    return {"prompt": [{"role": "user", "content": text(20)}], "image": f"{name}.png"}


def random_weights(completions):
    benchmark = {"random_weights": True, "completion_lengths": completions}
    sizes = {"num_generations": len(completions), "max_completion_length": max(completions)}
    return {"benchmark": benchmark, **sizes}


def least_bytes(folder, job, capability="86"):
    result = DryGpus(folder, f"{capability}:1000").run("check", job, "--json")
    return json.loads(result.stdout)["gpu_memory_bytes"]


def card_of(capability, size):
    return f"{capability}:{math.ceil(size / GIB * 1000) / 1000}"


EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
GEMMA4 = {"model_type": "gemma4_text", "vocab_size_per_layer_input": 151936, "num_hidden_layers": 4}
GEMMA4["layer_types"] = ["sliding_attention", "full_attention"] * 2
# What sets the newer families apart from the benchmarks' models.
OTHERS = {
    "qwen3_5": {"model_type": "qwen3_5_text", "full_attention_interval": 3},
    "qwen3_moe": {"model_type": "qwen3_moe", **EXPERTS},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", "full_attention_interval": 3, **EXPERTS},
    "gemma4": {**GEMMA4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_moe": {**GEMMA4, **EXPERTS, "enable_moe_block": True, "top_k_experts": 4},
    "tower": {},
}


def draw_job(draw, folder, shapes, method, family):
    """Two steps, of which only the second has the largest row."""
    vision = draw.random() < 0.3 if family is None else family == "tower"
    heads, head_dim = draw.choice([(16, 128), (32, 128), (32, 64), (8, 256)])
    shape = {
        "num_hidden_layers": draw.choice([3, 6]),
        "hidden_size": draw.choice([1024, 2048, 4096]),
        "intermediate_size": draw.choice([3072, 8192, 14336]),
        "num_attention_heads": 32 if vision else heads,
        "num_key_value_heads": draw.choice([2, 8]),
        "head_dim": 128 if vision else head_dim,
    }
    if not vision and draw.random() < 0.3:
        shape |= {"model_type": "gemma2", "hidden_activation": "gelu_pytorch_tanh"}
        shape |= {"query_pre_attn_scalar": 256, "sliding_window": 512}
    shape |= OTHERS.get(family, {})
    model = reshaped(shapes["forms" if vision else "math"], folder / "model", **shape)
    prompts = draw.choice([2, 4])
    if vision:
        largest = draw.choice([(1200, 800), (2400, 2400)])
        sizes = [(320, 320)] * prompts + [largest] * prompts
        rows = [picture_row(folder, name, size) for name, size in enumerate(sizes)]
    else:
        lengths = [30] * prompts + [draw.choice([100, 1500, 9000])] * prompts
        rows = [{"prompt": text(length)} for length in lengths]
    longest = draw.choice([16, 300, 1200])
    settings = {
        "prompts_per_step": prompts,
        "max_staleness": draw.choice([0, 0, 1]),
        "num_iterations": draw.choice([1, 1, 2]),
        "beta": draw.choice([0, 0.04]),
        "dtype": draw.choice(["bfloat16"] * 4 + ["float32"]),
        "lora": {"r": draw.choice([8, 16, 128]), "lora_dropout": draw.choice([0, 0, 0.05])},
        "gradient_checkpointing": draw.choice([None, None, False, True]),
        "shuffle_dataset": False,
        "log_completions": False,
        **random_weights([longest, draw.choice([1, longest // 2, longest])] * draw.choice([1, 4])),
    }
    if family == "tower":
        settings["lora"]["target_modules"] = "all-linear"
    if method != "grpo":
        settings |= {"method": method, "eval": {"path": "rows.jsonl", "max_rows": prompts + 1}}
        settings["rewards"] = draw.choice([None, [{"builtin": "random"}]])
    if method == "sft":
        rows = [row | {"completion": text(longest)} for row in rows]
        settings |= {"num_iterations": 1, "beta": 0}
    if method == "distill":
        larger = shape | {"hidden_size": 2 * shape["hidden_size"], "intermediate_size": 16384}
        settings["teacher"] = {"model": reshaped(model, folder / "teacher", **larger)}
    return write_job(folder, model, rows, load_in_4bit=draw.random() < 0.3, **settings)


JOBS = [("grpo", None)] * 10 + [("sft", None), ("distill", None)] * 2
JOBS += [("grpo", family) for family in OTHERS] + [("sft", "qwen3_5_moe"), ("sft", "tower")]


# COHORT_PLAN_ROUNDS=5 draws five times as many.
@pytest.mark.parametrize("seed", range(len(JOBS) * int(os.environ.get("COHORT_PLAN_ROUNDS", 1))))
def test_a_job_that_the_plan_takes_fits_the_card(tmp_path, shapes, seed):
    draw = random.Random(seed)
    job = draw_job(draw, tmp_path, shapes, *JOBS[seed % len(JOBS)])
    capability = draw.choice(["80", "86", "90"])
    need = least_bytes(tmp_path / "check", job, capability)
    size = need["one_gpu"] + draw.choice([0, 0, GIB // 2, 2 * GIB, 8 * GIB])
    cards = DryGpus(tmp_path / "cards", card_of(capability, size))
    assert len(cards.train(job).metrics) == 2
    assert cards.peak_bytes() <= size - LIBRARY_BYTES + GIB / 100
    # The plan bounds every way through a layer, which weighs most in models as shallow as these.
    assert cards.peak_bytes() + LIBRARY_BYTES > need["one_gpu"] / 2


@pytest.mark.parametrize("seed", range(len(JOBS)))
def test_a_split_job_that_the_plan_takes_fits_its_cards(tmp_path, shapes, seed):
    draw = random.Random(-seed)
    job = draw_job(draw, tmp_path, shapes, *JOBS[seed])
    shards = draw.choice([2, 4])
    job.write_text(json.dumps(json.loads(job.read_text()) | {"tensor_parallel_size": shards}))
    capability = draw.choice(["80", "86", "90"])
    checker = DryGpus(tmp_path / "check", *[f"{capability}:1000"] * shards)
    need = json.loads(checker.run("check", job, "--json").stdout)["gpu_memory_bytes"]["one_gpu"]
    size = need + draw.choice([0, 0, GIB // 2, 2 * GIB])
    cards = DryGpus(tmp_path / "cards", *[card_of(capability, size)] * shards)
    assert len(cards.train(job).metrics) == 2
    assert max(map(cards.peak_bytes, range(shards))) <= size - LIBRARY_BYTES - GIB + GIB / 100


@pytest.mark.parametrize("seed", range(12))
def test_the_jobs_that_the_plan_runs_at_once_fit_the_card(tmp_path, shapes, seed):
    draw = random.Random(1000 + seed)
    job = draw_job(draw, tmp_path, shapes, *JOBS[seed])
    need = least_bytes(tmp_path / "check", job, "90")["one_gpu"]
    size = need + draw.choice([GIB, 3 * GIB, 8 * GIB])
    cards = DryGpus(tmp_path / "cards", card_of("90", size))
    log = cards.train(job, "--sweep=seed=0,1", "--sweep=lora.r=4,8").log
    assert log.count("step 2/2") == 4
    assert cards.peak_bytes() <= size - LIBRARY_BYTES + GIB / 100


def test_a_model_that_no_card_holds_is_split_without_being_asked(tmp_path, shapes):
    job = write_job(tmp_path, shapes["math"], [{"prompt": text(20)}], **random_weights([8, 8]))
    cards = DryGpus(tmp_path / "cards", "86:4.8", "86:4.8")
    assert "1 colocated learner, split 2 ways" in cards.run("check", job).stdout
    report = json.loads(cards.run("doctor", job, "--quick", "--json").stdout)["prediction"]
    assert [(c["shards"], c["fits"]) for c in report["choices"]] == [(1, 0), (1, 0), (2, 1)]
    assert "Unsplit, a GPU would need" in cards.train(job).log


@pytest.mark.parametrize(
    ("workload", "card", "changes"),
    [
        ("forms", "89:23.6", []),
        ("forms", "89:23.6", ["--set=max_staleness=1"]),
        ("forms", "86:11.6", ["--set=load_in_4bit=true"]),
        ("forms-sft", "89:23.6", []),
        ("math", "86:7.6", ["--set=prompts_per_step=8"]),
        ("mixture", "89:23.6", ["--set=load_in_4bit=true"]),
    ],
)
def test_the_benchmarks_train_on_small_cards_and_fill_them(tmp_path, workload, card, changes):
    cards = DryGpus(tmp_path / "cards", card)
    result = cards.run("bench", workload, "--warmup=0", "--steps=1", "--json", *changes)
    assert json.loads(result.stdout)["step_s"] > 0
    assert cards.peak_bytes() + LIBRARY_BYTES > 0.85 * float(card.split(":")[1]) * GIB


SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SPLIT = {"tensor_parallel_size": 4, "prompts_per_step": 32, **random_weights([512] * 8)}
LONG = {"load_in_4bit": True, "prompts_per_step": 1, **random_weights([32768] * 2)}


@pytest.mark.parametrize(
    ("family", "sizes", "card", "settings"),
    [
        pytest.param("qwen3", (36, 4096, 12288, 32), "86:23.6", LONG, id="Qwen3-8B"),
        pytest.param("qwen3", (64, 5120, 25600, 64), "86:23.6", SPLIT, id="Qwen3-32B"),
        pytest.param("llama", (80, 8192, 28672, 64), "90:79", SPLIT, id="Llama-3-70B"),
    ],
)
def test_the_manuals_large_jobs_train(tmp_path, shapes, family, sizes, card, settings):
    """With -s it prints the peaks of docs/memory.md."""
    shape = dict(zip(SIZES, sizes, strict=True), model_type=family)
    model = reshaped(shapes["math"], tmp_path / "model", tie_word_embeddings=False, **shape)
    rows = [{"prompt": text(256)}] * 32
    job = write_job(tmp_path, model, rows, max_steps=1, lora={"r": 16}, **settings)
    count = settings.get("tensor_parallel_size", 1)
    cards = DryGpus(tmp_path / "cards", *[card] * count)
    assert len(cards.train(job).metrics) == 1
    peak = max(map(cards.peak_bytes, range(count)))
    print(f"peak: {peak / GIB:.1f} GiB")
    assert peak + LIBRARY_BYTES <= float(card.split(":")[1]) * GIB


def test_a_sample_that_is_too_long_otherwise_keeps_its_layers_inputs_on_the_host(tmp_path, shapes):
    model = reshaped(shapes["math"], tmp_path / "model")
    rows = [{"prompt": text(8000), "completion": text(8)}]
    job = write_sft_job(tmp_path, model, rows, max_steps=1, benchmark={"random_weights": True})
    inputs, peaks = 28 * 2048 * 2 * 8000, []
    least = least_bytes(tmp_path / "check", job)["one_gpu"]
    for name, size in [("short", least), ("enough", least + 1.2 * inputs)]:
        cards = DryGpus(tmp_path / name, card_of("86", size))
        cards.train(job, "--set", f"output_dir={tmp_path / name / 'out'}")
        peaks.append(cards.peak_bytes())
    assert peaks[1] - peaks[0] > 0.8 * inputs


def test_the_host_holds_one_micro_batchs_inputs_however_far_the_card_is_behind(tmp_path, shapes):
    model = reshaped(shapes["math"], tmp_path / "model")
    rows = [{"prompt": text(8000), "completion": text(8)}] * 3
    settings = {"max_steps": 1, "prompts_per_step": 3, "benchmark": {"random_weights": True}}
    job = write_sft_job(tmp_path, model, rows, **settings)
    least = least_bytes(tmp_path / "check", job)["one_gpu"]
    cards = DryGpus(tmp_path / "cards", card_of("86", least), SIM_GPU_LATE="1")
    cards.train(job)
    assert 0.9 < cards.counts["pinned_bytes"] / (28 * 2048 * 2 * 8000) < 1.3


@pytest.fixture
def long_job(tmp_path, shapes):
    model = reshaped(shapes["math"], tmp_path / "model", num_hidden_layers=4)
    rows = [{"prompt": text(20)}] * 300 + [{"prompt": text(20_000)}]
    return write_job(tmp_path, model, rows, shuffle_dataset=False, **random_weights([8, 8]))


def test_check_doctor_and_train_draw_one_line(tmp_path, long_job):
    """The row that decides lies far beyond the first step."""
    need = least_bytes(tmp_path / "check", long_job)["one_gpu"]
    for name, size, code in [("enough", need, 0), ("short", need - GIB // 100, 2)]:
        card = card_of("86", size)
        checked = DryGpus(tmp_path / f"check-{name}", card).run("check", long_job, code=code)
        doctor = DryGpus(tmp_path / f"doctor-{name}", card)
        report = json.loads(doctor.run("doctor", long_job, "--quick", "--json", code=code).stdout)
        (memory,) = [check for check in report["checks"] if check["name"] == "job_memory"]
        cards = DryGpus(tmp_path / f"train-{name}", card)
        run = cards.train(long_job, "--set", f"output_dir={tmp_path / name}", code=code)
        for message in (checked.stderr, memory["remedy"], run.log):
            assert ("max_prompt_length, which allows 20,000 tokens" in message) == (code == 2)
    assert cards.counts["launches"] == 0  # No weight was loaded.


def test_check_judges_other_cards_than_this_machines(tmp_path, long_job):
    cards = DryGpus(tmp_path / "cards", "86:2")
    assert "--card-gib" in cards.run("check", long_job, code=2).stderr
    cards.run("check", long_job, "--card-gib", 24)
    cards.run("check", long_job, "--gpus", 0)


def test_on_policy_the_cache_and_the_activations_take_turns(tmp_path, shapes):
    model = reshaped(shapes["math"], tmp_path / "model", num_hidden_layers=8)
    settings = {"kv_cache_tokens": 50_000, "micro_batch_tokens": 4096, **random_weights([512] * 4)}
    cache_bytes = 50_000 * 8 * 2 * 8 * 128 * 2
    peaks = []
    for staleness in (0, 1):
        rows = [{"prompt": text(30)}] * 8
        job = write_job(tmp_path / str(staleness), model, rows, max_staleness=staleness, **settings)
        cards = DryGpus(tmp_path / f"cards-{staleness}")
        cards.train(job)
        peaks.append(cards.peak_bytes())
    assert peaks[1] - peaks[0] > 0.8 * cache_bytes


def test_two_processes_keep_to_their_parts_of_a_card(tmp_path):
    cards = DryGpus(tmp_path / "cards", "86:15.6")
    flags = ["--learner-gpus", 0, "--rollout-gpus", 0, "--set=prompts_per_step=8"]
    cards.run("bench", "math", "--warmup=0", "--steps=1", *flags)
    assert cards.peak_bytes() < 15.6 * GIB - 2 * LIBRARY_BYTES

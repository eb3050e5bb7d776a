"""The launches, bytes and arithmetic of a workload's step, and the cost model's time for them."""

import functools
import json
import re
import subprocess

import pytest
from support.paths import BUILD, COHORT, ROOT
from support.sim_gpu import GIB, DryGpus

# A card, with its ceilings for a product and for a copy.
H100, A100, RTX_4090 = "90:79", "80:79", "89:23.6"
CEILINGS = {H100: (672e12, 3.02e12), A100: (250e12, 1.8e12), RTX_4090: (150e12, 0.92e12)}
FP8 = "--set=kv_cache_dtype=fp8"


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """The counts of a run's second step, which has none of the start."""

    @functools.cache
    def count(card, workload, *flags):
        totals = []
        for steps in (1, 2):
            cards = DryGpus(tmp_path_factory.mktemp("run") / "gpus", card, SIM_GPU_EFFORT="1")
            cards.run("bench", workload, "--warmup=0", f"--steps={steps}", *flags)
            totals.append(cards.counts)
        return totals[1] - totals[0]

    return count


def in_a_decode_step(counts):
    return counts["launches_in_graphs"] / counts["graph_launches"]


def outside_graphs(counts):
    return counts["launches"] - counts["launches_in_graphs"]


def seconds(counts, card):
    """At the shares of its ceilings that cuBLAS and flash attention reached on an H100."""
    flops, bandwidth = CEILINGS[card]
    total = 3.5e-6 * counts["launches"] + counts["attention flops"] / (0.25 * flops)
    for kind in ("products", "low rank", "cache", "other"):
        for name in (kind, f"decoding {kind}"):
            total += max(
                counts[f"{name} flops"] / flops, counts[f"{name} bytes"] / (0.9 * bandwidth)
            )
    return total


def predicted(folder, card, workload, *flags):
    command = [COHORT, "bench", workload, "--steps=0", "--device=cpu", "--keep", folder]
    subprocess.run(command, check=True, capture_output=True)
    capability, gib = card.split(":")
    gpu = {"architecture": int(capability), "memory_bytes": int(float(gib) * GIB)}
    gpu["matmul_flops"], gpu["copy_bytes_per_second"] = CEILINGS[card]
    (folder / "card.json").write_text(json.dumps({"readings": {"gpus": [gpu]}}))
    command = [COHORT, "doctor", folder / "job.yaml", "--readings", folder / "card.json", "--json"]
    report = subprocess.run([*command, *flags], capture_output=True)
    return json.loads(report.stdout)["prediction"]["placements"][0]["step_s"]


def test_no_kernel_spills_its_registers():
    """But for the sampler's kernel for a vocabulary that is no multiple of 4."""
    program = ROOT / ".deps/site/triton/backends/nvidia/bin/cuobjdump"
    library = BUILD / "lib/cohort/libcohort_kernels.so"
    usage = subprocess.check_output([program, "-res-usage", library], text=True)
    stacks = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage)
    assert len(stacks) > 100
    assert [name for name, size in stacks if size != "0" and "SampleKernelILi1E" not in name] == []


def test_math_has_a_small_graph_and_lora_moves_little(step):
    counts = step(H100, "math")
    assert 28 * 10 < in_a_decode_step(counts) <= 345
    assert 150e9 < counts["low rank bytes"] <= 260e9


def test_an_fp8_cache_is_half_as_much_to_read(step):
    tokens = 32 * (256 * 512 + 8 * 512 * 513 // 2)
    plain = tokens * 28 * 8 * 128 * 2 * 2
    assert step(H100, "math")["decoding cache bytes"] == pytest.approx(plain, rel=0.001)
    assert plain / 2 < step(H100, "math", FP8)["decoding cache bytes"] <= 2.3e12


def test_delta_net_learns_in_few_launches(step):
    assert 0 < outside_graphs(step(H100, "qwen3.5")) <= 40_000


@pytest.mark.parametrize("card", [H100, A100])
def test_experts_take_few_launches_and_no_wait(step, card):
    counts = step(card, "mixture")
    assert 48 * 10 < in_a_decode_step(counts) <= 700
    assert outside_graphs(counts) <= 40_000
    assert counts["host_waits"] <= 100


def test_a_small_card_keeps_the_layers_that_fit(step):
    """Each of the eight groups is a micro-batch, and a layer that runs again rotates again."""

    def rotations(*flags):
        counts = step(RTX_4090, "forms", *flags)
        return sum(
            calls for name, calls in counts.items() if re.search("RotaryKernel<.*, 8>", name)
        )

    every_layer = rotations("--set=micro_batch_tokens=2048", "--set=gradient_checkpointing=true")
    assert 6 <= (every_layer - rotations()) / 8 < 36


@pytest.mark.parametrize(
    ("card", "workload", "flags"),
    [
        (H100, "math", []),
        (H100, "math", [FP8]),
        (H100, "forms", []),
        (H100, "forms-sft", []),
        (H100, "qwen3.5", []),
        (H100, "mixture", []),
        (A100, "mixture", []),
        (RTX_4090, "math", []),
        (RTX_4090, "forms", []),
        (RTX_4090, "forms", ["--set=load_in_4bit=true"]),
    ],
    ids=str,
)
def test_the_cost_model_agrees_with_the_counts(tmp_path, step, card, workload, flags):
    counted = seconds(step(card, workload, *flags), card)
    model = predicted(tmp_path, card, workload, *flags)
    print(f"counted {counted:.2f} s, predicted {model:.2f} s")
    assert model == pytest.approx(counted, rel=0.05)

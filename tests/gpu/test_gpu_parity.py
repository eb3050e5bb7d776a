"""Each family, method and format of weights on a GPU, against transformers and PEFT."""

import json
import shutil

import pytest
import torch
from support.answers import CONVERSATIONS, encode, mean_loss
from support.episodes import LOOK, policy_gradient, write_episode_job
from support.fp8_cache import check_sampler
from support.gpu_parity import BOUNDS, check_step, write_step
from support.parity import picture_rows, published_model
from support.paths import ROOT
from support.reference import (
    KEEP_GRADIENT,
    Policy,
    decoder_modules,
    largest_gap,
    random_adapter,
    relative_error,
    saved_gradient,
)
from support.sim_gpu import SimGpus
from support.tiny_models import FAMILIES, VISION_FAMILIES, load_reference, tiny_model
from support.training import Run, write_job, write_sft_job

PICTURES = [[(67, 131)], [(97, 33), (150, 111)]]
DENSE_FAMILIES = [family for family in FAMILIES if "moe" not in family]


def with_pictures(folder, model, family):
    if family not in VISION_FAMILIES:
        return {}
    rows, pixels, _ = picture_rows(folder, model, PICTURES)
    return {"rows": rows, "pixels": pixels}


@torch.no_grad()
def without_near_ties(original, folder):
    """A copy in which rounding cannot change a token's experts, and the modules to adapt.

    Its routers read six values of the embedding, which no layer writes. Two of them are positive.
    """
    model, writers = load_reference(original), ("o_proj", "out_proj", "down_proj")
    embedding = model.get_input_embeddings().weight
    ranks = torch.rand(len(embedding), 6, generator=torch.manual_seed(0)).argsort(1)
    embedding[:, :6] = embedding.std() * torch.tensor([2, 1, -1, -1, -1, -1])[ranks]
    routers = 0
    for name, weight in model.named_parameters():
        if name.removesuffix(".weight").endswith(writers):
            weight[..., :6, :] = 0
        elif name.endswith(("mlp.gate.weight", "router.proj.weight")):
            routers += 1
            weight.copy_(torch.eye(*weight.shape).roll(routers, 0))
    assert routers > 1
    model.save_pretrained(shutil.copytree(original, folder))
    return folder, [name for name in decoder_modules(model) if not name.endswith(writers)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_in_float32(tmp_path, tiny, gpus, family):
    pictures = with_pictures(tmp_path, tiny(family), family)
    check_step(gpus(), tmp_path, tiny(family), "float32", **pictures)


@pytest.mark.parametrize("card", ["ampere", "hopper"])
@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_a_family_in_bfloat16(tmp_path, tiny, gpus, family, card):
    pictures = with_pictures(tmp_path, tiny(family), family)
    check_step(gpus(hopper=card == "hopper"), tmp_path, tiny(family), "bfloat16", **pictures)


@pytest.mark.parametrize("card", ["ampere", "hopper"])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "gemma4_moe"])
def test_sparse_routing_in_bfloat16(tmp_path, tiny, gpus, family, card):
    model, modules = without_near_ties(tiny(family), tmp_path / "model")
    cards = gpus(hopper=card == "hopper")
    check_step(cards, tmp_path, model, "bfloat16", adapter={"target_modules": modules})


def test_experts_take_one_product_on_any_card(tmp_path, gpus):
    shape = {"hidden_size": 128, "moe_intermediate_size": 64}
    original = tiny_model("qwen3_moe", tmp_path / "original", **shape)
    model, modules = without_near_ties(original, tmp_path / "model")
    run = check_step(gpus(), tmp_path, model, "bfloat16", adapter={"target_modules": modules})
    assert "Experts in prefill and training" in run.log and "cuBLAS for each" not in run.log


def test_delta_net_at_its_published_head_size(tmp_path, gpus):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model, cards = tiny_model("qwen3_5_text", tmp_path / "model", **heads), gpus()
    check_step(cards, tmp_path, model, "bfloat16")
    if isinstance(cards, SimGpus):  # Once in the check before step 1, and then for two layers.
        assert cards.launches_of("DeltaGradientKernel") > 2 + 2


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl", "gemma3_vision"])
def test_an_adapted_tower(tmp_path, tiny, gpus, family, dtype):
    pictures = with_pictures(tmp_path, tiny(family), family)
    adapter = {"target_modules": "all-linear"}
    check_step(gpus(), tmp_path, tiny(family), dtype, adapter=adapter, **pictures)


def test_an_fp8_cache_rounds_as_torch_does(tmp_path, tiny, gpus):
    job, policy = write_step(tmp_path, tiny(), "float32", kv_cache_dtype="fp8")
    check_sampler(policy, gpus().train(job, device="cuda").completions())


def test_an_fp8_cache_on_tensor_cores(tmp_path, tiny, gpus):
    """The cache is small, so samples give their pages up and are prefilled again."""
    job, _ = write_step(tmp_path, tiny(), "bfloat16", kv_cache_dtype="fp8", kv_cache_tokens=256)
    assert 1 < gpus().train(job, device="cuda").metrics[0]["logprob_gap_exp"] < 1.05


@pytest.mark.parametrize("rank", [6, 32, 48])
def test_ranks_on_both_sides_of_the_fused_ones(tmp_path, tiny, gpus, rank):
    check_step(gpus(), tmp_path, tiny(), "bfloat16", adapter={"r": rank, "lora_alpha": rank})


def test_the_twins(tmp_path, tiny, gpus):
    check_step(gpus(), tmp_path, tiny("gemma2"), "float32", "--kernels=reference")


def test_float32_is_not_rounded_where_the_environment_asks_for_tf32(tmp_path, tiny, gpus):
    cards = gpus(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1", NVIDIA_TF32_OVERRIDE="1")
    check_step(cards, tmp_path, tiny(), "float32")


@pytest.mark.parametrize("dtype", BOUNDS)
def test_a_long_prompt_is_learned_from_the_samplers_products(tmp_path, gpus, dtype):
    """It is also too long to be copied for each sample, so a library attends in two passes."""
    model = tiny_model("qwen2", tmp_path / "model", intermediate_size=1024)
    short = {"benchmark": {"completion_lengths": [1, 2, 3, 5] * 2}, "num_generations": 8}
    rows = [{"prompt": "~" * 530}]
    run = check_step(gpus(), tmp_path, model, dtype, rows=rows, prompts_per_step=1, **short)
    assert run.metrics[0]["kept_prompt_tokens"] == len(run.completions()[0]["prompt_ids"]) - 1


def test_recomputed_layers_and_split_groups(tmp_path, tiny, gpus):
    settings = {"gradient_checkpointing": True, "micro_batch_tokens": 1, "kv_cache_tokens": 256}
    check_step(gpus(), tmp_path, tiny("qwen3_5_text"), "float32", **settings)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("kind", ["load_in_4bit", "nf4", "fp8", "int4"])
def test_quantised_weights(tmp_path, gpus, kind, dtype):
    for package in ("bitsandbytes", "compressed_tensors"):  # A GPU host may lack them.
        pytest.importorskip(package)
    from support import quantized

    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    original = tiny_model("qwen3", tmp_path / "original", **shape)
    on_load = kind == "load_in_4bit"
    stored, plain = getattr(quantized, "nf4" if on_load else kind)(original, tmp_path)
    model = original if on_load else stored
    check_step(gpus(), tmp_path, model, dtype, plain=plain, load_in_4bit=on_load or None)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
def test_sampler_and_learner_agree_on_experts_and_delta_net_in_4_bits(tmp_path, tiny, gpus, family):
    job, _ = write_step(tmp_path, tiny(family), "bfloat16", load_in_4bit=True, max_steps=2)
    for metrics in gpus().train(job, device="cuda").metrics:
        assert metrics["logprob_gap_exp"] < 1.05


@pytest.mark.parametrize("dtype", BOUNDS)
def test_a_supervised_step(tmp_path, tiny_chat, gpus, dtype):
    start, error = random_adapter(tiny_chat(), tmp_path / "start"), BOUNDS[dtype][1]
    settings = {"dtype": dtype, "max_steps": 1, "lora": {"init_from": start}, **KEEP_GRADIENT}
    job = write_sft_job(tmp_path, tiny_chat(), CONVERSATIONS, **settings)
    run = gpus().train(job, device="cuda")
    policy = Policy(tiny_chat(), start)
    loss = mean_loss(policy, [encode(tiny_chat(), row["messages"]) for row in CONVERSATIONS])
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=error)
    assert relative_error(saved_gradient(run.checkpoint(1)), policy.gradient(loss)) < error


def test_distilling_another_model(tmp_path, tiny, gpus):
    settings = {"method": "distill", "teacher": {"model": tiny("qwen2")}, "rewards": None}
    job, student = write_step(tmp_path, tiny(), "float32", **settings)
    run, teacher = gpus().train(job, device="cuda"), Policy(tiny("qwen2"))
    own, taught = (
        torch.cat([p.logprobs(s) for s in run.completions()]) for p in (student, teacher)
    )
    gaps = (own - taught).detach()
    assert run.metrics[0]["teacher_kl"] == pytest.approx(gaps.mean().item(), abs=1e-4)
    theirs = student.gradient((gaps * own).mean())
    assert relative_error(saved_gradient(run.checkpoint(1)), theirs) < 1e-4


def test_episodes_go_on_from_their_cache(tmp_path, caller, gpus):
    start = random_adapter(caller(), tmp_path / "start")
    settings = {"dtype": "float32", "lora": {"init_from": start}, "tools": ["play.py:look"]}
    job = write_episode_job(tmp_path, caller(), LOOK, **settings, **KEEP_GRADIENT)
    run = gpus().train(job, device="cuda")
    assert run.metrics[0]["episodes/turns"] > 1
    theirs = policy_gradient(Policy(caller(), start), run.completions())
    assert relative_error(saved_gradient(run.checkpoint(1)), theirs) < 1e-4


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_sampler_and_learner_agree_in_a_deep_model(tmp_path, gpus, family):
    """The temperature sharpens the random model to a trained one's entropy of about 1 nat."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8, "head_dim": 128}
    if family == "gemma2":
        shape |= {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 48}
        shape |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        shape["tie_word_embeddings"] = False  # Tied, a random model repeats its last token.
    model = tiny_model(family, tmp_path / "model", **shape)
    start = random_adapter(model, tmp_path / "start", size=0.02)
    settings = {"dtype": "bfloat16", "temperature": 0.17, "lora": {"init_from": start}}
    length, steps = (200, 3) if torch.cuda.is_available() else (60, 1)
    settings |= {"benchmark": {"completion_lengths": [length] * 4}, "max_completion_length": length}
    job = write_job(tmp_path, model, learning_rate=1e-4, max_steps=steps, **settings)
    for metrics in gpus().train(job, device="cuda").metrics:
        assert 0.5 < metrics["entropy"] < 1.5
        assert metrics["logprob_gap_exp"] < 1.05


@pytest.mark.timeout(3600)
def test_the_quickstart_with_an_fp8_cache(tmp_path, gpus):
    changes = {"kv_cache_dtype": "fp8", "max_steps": 2, "output_dir": str(tmp_path / "out")}
    flags = [f"--set={name}={value}" for name, value in (changes | {"eval.max_rows": 2}).items()]
    published_model()
    gpus().run("train", ROOT / "examples/quickstart/job.yaml", "--device=cuda", *flags)
    gaps = [line["logprob_gap_exp"] for line in Run(tmp_path / "out").metrics]
    print(gaps)
    assert len(gaps) == 2 and max(gaps) < 1.05


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("dtype", BOUNDS)
def test_the_quickstart_with_its_published_weights(tmp_path, gpus, dtype):
    """Each step's samples are held against the adapter that the step before it saved."""
    folder, out = published_model(), tmp_path / "out"
    changes = {"dtype": dtype, "max_steps": 3, "save_steps": 1, "save_total_limit": 3}
    changes |= {"output_dir": str(out), "eval.max_rows": 2}
    flags = [f"--set={name}={json.dumps(value)}" for name, value in changes.items()]
    gpus().run("train", ROOT / "examples/quickstart/job.yaml", "--device=cuda", *flags)
    run = Run(out)
    assert all(line["grad_norm"] > 0 and line["logprob_gap_exp"] < 1.05 for line in run.metrics)
    for step in (1, 2, 3):
        adapter, samples = run.checkpoint(step - 1) if step > 1 else None, run.completions(step)
        ours = largest_gap(Policy(folder, adapter), samples)
        # A real model's rounding is larger than a tiny one's, so transformers' own sets the bound.
        exact, rounded = Policy(folder, adapter), Policy(folder, adapter, torch.bfloat16)
        theirs = max((exact.logprobs(s) - rounded.logprobs(s)).abs().max().item() for s in samples)
        print(f"step {step}: a gap of {ours:.2g}, and of {theirs:.2g} for transformers' bfloat16")
        assert ours < (1e-4 if dtype == "float32" else theirs)

"""Quantised base weights, against bitsandbytes, compressed-tensors, transformers and PEFT."""

import functools
import json
import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import quantized
from support.job_service import cohort
from support.reference import (
    KEEP_GRADIENT,
    Policy,
    Step,
    largest_gap,
    random_adapter,
    relative_error,
    saved_gradient,
)
from support.tiny_models import load_reference, tiny_model
from support.training import ONE_PROCESS, train, write_job

# Like Unsloth's checkpoints: nested scales, and some modules of a joined product left plain.
MIXED = {
    "bnb_4bit_use_double_quant": True,
    "llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn.k_proj", "model.layers.1.mlp"],
}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 2}
FORMATS = {
    "load_in_4bit": ("qwen2", {}, quantized.nf4),
    "nf4": ("gemma3", {}, quantized.nf4),
    "mixed nf4": ("qwen3", WIDE, functools.partial(quantized.nf4, **MIXED)),
    "nf4 with a tower": ("qwen3_vl", {}, quantized.nf4),
    "nf4 with DeltaNet": ("qwen3_5", {}, quantized.nf4),
    "fp8": ("qwen3", WIDE, quantized.fp8),
    "int4": ("qwen3", {}, quantized.int4),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """trained(format) gives a run of one step, its start, and the plain twin of its base."""

    @functools.cache
    def run(name):
        folder, (family, shape, quantize) = tmp_path_factory.mktemp("run"), FORMATS[name]
        original = tiny_model(family, folder / "original", **shape)
        model, plain = quantize(original, folder)
        start = random_adapter(original, folder / "start")
        settings = {"max_steps": 1, "lora": {"init_from": start}, **KEEP_GRADIENT}
        if name == "load_in_4bit":
            model, settings["load_in_4bit"] = original, True
        job = write_job(folder, model, eval={"path": "rows.jsonl"}, **settings)
        return train(job, "--learners=2", "--workers=1"), start, plain

    return run


@pytest.mark.parametrize("name", FORMATS)
def test_a_step_matches_transformers_and_merges_into_the_same_values(tmp_path, trained, name):
    run, start, plain = trained(name)
    policy, samples = Policy(plain, start), run.completions()
    loss = Step(samples, {}, [policy.logprobs(sample) for sample in samples]).loss()
    assert largest_gap(policy, samples) < 1e-4
    assert relative_error(saved_gradient(run.checkpoint(1)), policy.gradient(loss)) < 1e-4
    assert largest_gap(Policy(plain.with_name("original"), start), samples) > 1e-2

    cohort("export", run.folder, tmp_path / "merged", "--merge")
    theirs = Policy(plain, run.folder / "adapter").model.merge_and_unload()
    torch.testing.assert_close(
        load_reference(tmp_path / "merged").state_dict(), theirs.state_dict()
    )


@pytest.mark.parametrize("name", ["load_in_4bit", "mixed nf4"])
def test_the_printed_python_loads_the_adapter_on_the_quantised_base(tmp_path, trained, name):
    run, _, plain = trained(name)
    printed = cohort("export", run.folder, tmp_path / "adapter").stdout
    loaded = {}
    exec(textwrap.dedent(printed.partition("Load it in Python:")[2]), loaded)
    assert loaded["model"].is_loaded_in_4bit
    ids = torch.tensor([run.completions()[0]["prompt_ids"]])
    # With gradients, bitsandbytes does not take its CPU path for inference, which is in bfloat16.
    theirs = loaded["model"].train()(ids).logits
    ours = Policy(plain, run.folder / "adapter").model(ids).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_an_adapter_brings_load_in_4bit_with_it_and_a_run_keeps_it(tmp_path, trained):
    run, _, plain = trained("load_in_4bit")
    original, adapter = plain.with_name("original"), run.folder / "adapter"
    job = write_job(tmp_path, original, max_steps=1, lora={"init_from": adapter})
    assert largest_gap(Policy(plain, adapter), train(job, *ONE_PROCESS).completions()) < 1e-4
    changed = train(job, *ONE_PROCESS, "--set=max_steps=2", "--set=load_in_4bit=false", code=2)
    assert "load_in_4bit" in changed.log


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("fp8", "weight_scale_inv", lambda scales: scales.repeat(2, 1), "has the wrong shape"),
        ("fp8", "weight_scale_inv", None, "is in no quantised format"),
        ("int4", "weight_scale", None, "lacks the tensor"),
        ("int4", "weight_shape", lambda shape: 2 * shape, "do not fit its shape"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, trained, name, suffix, change, message):
    stored = trained(name)[2].with_name("stored")
    model = tmp_path / "model"
    model.mkdir()
    for file in stored.glob("*.j*"):
        (model / file.name).symlink_to(file)
    tensors, damaged = load_file(stored / "model.safetensors"), "model.layers.1.mlp.down_proj."
    tensor = tensors.pop(damaged + suffix)
    save_file(
        tensors | ({damaged + suffix: change(tensor)} if change else {}),
        model / "model.safetensors",
    )
    log = train(write_job(tmp_path, model), *ONE_PROCESS, code=2).log
    assert message in log
    assert damaged in log


def test_the_plan_counts_the_layers_that_a_checkpoint_leaves_unquantised(tmp_path, trained):
    stored, needs = trained("mixed nf4")[2].with_name("stored"), []
    config = json.loads((stored / "config.json").read_text())
    for number, skipped in enumerate(
        [[], ["model.visual.layers.1"], ["model.layers.1.mlp"], ["re:.*1.mlp"]]
    ):
        model = tmp_path / str(number)
        model.mkdir()
        for file in stored.glob("tokenizer*"):
            (model / file.name).symlink_to(file)
        config["quantization_config"]["llm_int8_skip_modules"] = skipped
        (model / "config.json").write_text(json.dumps(config))
        job = write_job(model, model, benchmark={"random_weights": True})
        needs.append(
            json.loads(cohort("check", job, "--json").stdout)["gpu_memory_bytes"]["one_gpu"]
        )
    unquantised = 3 * 128 * 256 * (2 - 4.5 / 8)
    assert [need - needs[0] for need in needs] == pytest.approx(
        [0, 0, unquantised, unquantised], rel=0.1
    )

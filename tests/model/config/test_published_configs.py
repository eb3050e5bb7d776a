"""The published configs, against the models that transformers builds from them."""

import json
import subprocess

import pytest
import torch
import transformers
from support.paths import BUILD, SHARED, shared

PUBLISHED = sorted(path.parent.name for path in SHARED.glob("models/*/config.json"))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def ours(folder):
    return json.loads(subprocess.check_output([BUILD / "test/config_probe", folder]))


def changed(name, folder, **fields):
    config = json.loads(shared(f"models/{name}/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def theirs(config):
    """Returns the facts that must be equal, and the numbers that must be close."""
    text = config.get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(text)
    layer = model.layers[0]
    attention = layer.self_attn
    rotary = type(model.rotary_emb)(text)
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * len(model.layers)

    def by_layer(name):
        return [getattr(rotary, name if hasattr(rotary, name) else f"{k}_{name}") for k in kinds]

    facts = {
        "embedding": list(model.embed_tokens.weight.shape),
        "tied": config.tie_word_embeddings,
        "qkv_bias": attention.q_proj.bias is not None,
        "qk_norm": hasattr(attention, "q_norm"),
        "caps": [getattr(text, f"{at}_logit_softcapping", None) or 0 for at in ("attn", "final")],
        "windows": [text.sliding_window if kind == "sliding_attention" else 0 for kind in kinds],
        "shapes": {
            name.split(".")[-1]: list(module.weight.shape)
            for name, module in layer.named_modules()
            if isinstance(module, torch.nn.Linear)
        },
    }
    numbers = {
        "epsilon": text.rms_norm_eps,
        "attention_scale": attention.scaling,
        "frequencies": torch.stack(by_layer("inv_freq")),
        "amplitudes": by_layer("attention_scaling"),
    }
    return facts, numbers


def assert_same_in_both_spellings(folder, scratch):
    config = transformers.AutoConfig.from_pretrained(folder)
    facts, numbers = theirs(config)
    config.save_pretrained(scratch)
    for parsed in (ours(folder), ours(scratch)):
        assert {name: parsed.get(name) for name in facts} == facts, parsed.get("error")
        for name, expected in numbers.items():
            torch.testing.assert_close(
                torch.tensor(parsed[name]), torch.as_tensor(expected), rtol=1e-6, atol=0
            )


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_describes_the_model_that_transformers_builds(name, tmp_path):
    assert_same_in_both_spellings(shared(f"models/{name}"), tmp_path)


def test_yarn_scales_as_in_transformers(tmp_path):
    folder = changed("Qwen3-0.6B", tmp_path, rope_scaling=YARN)
    assert_same_in_both_spellings(folder, tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("Qwen3-0.6B", {151645, 151643}),
        ("Qwen3-VL-8B-Instruct", {151645, 151643}),
        ("Llama-3.2-1B-Instruct", {128001, 128008, 128009}),
        ("gemma-2-2b-it", {1, 107}),
        ("gemma-3-1b-it", {1, 106}),
    ],
)
def test_every_end_id_counts(name, ids):
    assert set(ours(shared(f"models/{name}"))["end_ids"]) == ids


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "qwen3_next"}, "'qwen3_next' is not supported. These are: llama"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised (awq)"),
        (
            {"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}},
            "(bitsandbytes int8). Cohort reads",
        ),
        (
            {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
            "(bitsandbytes fp4)",
        ),
        ({"quantization_config": {"quant_method": "fp8"}}, "(fp8 with other blocks)"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' is not supported"),
        ({"hidden_size": "large"}, "'hidden_size' has the wrong type"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(fields, named, tmp_path):
    error = ours(changed("Qwen3-0.6B", tmp_path, **fields))["error"]
    assert error.startswith(f"INVALID_ARGUMENT: {tmp_path}/config.json")
    assert named in error

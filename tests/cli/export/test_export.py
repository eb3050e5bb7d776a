"""`cohort export`, with its results loaded by PEFT and transformers."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from support.paths import COHORT
from support.reference import Policy, random_adapter, saved_adapter
from support.tiny_models import load_reference, tiny_model
from support.training import train, write_job

CHAT = [{"role": "user", "content": "What is 2 + 2?"}]
IDS = torch.arange(20, 40)[None]
PIXELS = {"min_pixels": 96 * 96, "max_pixels": 128 * 128}


def export(*arguments, code=0):
    result = subprocess.run(
        [COHORT, "export", *map(str, arguments)], capture_output=True, text=True
    )
    assert result.returncode == code, result.stderr
    return result


def follow(result):
    """Runs the printed Python. Returns its model, its processor and the words of vLLM's command."""
    serve, load = result.stdout.split("Load it in Python:")
    names = {}
    exec(textwrap.dedent(load), names)
    return names["model"], names["processor"], shlex.split(serve.split("vLLM:")[1])


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def weights(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def w_plus_2ba(base, adapter):
    merged, factors = weights(base), saved_adapter(adapter)
    for name in merged:
        stem = "base_model.model." + name.removesuffix("weight")
        if name.endswith("_proj.weight"):
            merged[name] += 2 * factors[stem + "lora_B.weight"] @ factors[stem + "lora_A.weight"]
    return merged


def peak_bytes_of_export(*arguments):
    """From a new interpreter, since a child's peak begins at its parent's."""
    script = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    script += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    output = subprocess.check_output([sys.executable, "-c", script, COHORT, "export", *arguments])
    return 1024 * int(output.split()[-1])


def same_adapter(one, other):
    a, b = saved_adapter(one), saved_adapter(other)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    job = write_job(folder, tiny("qwen3_vl"), save_steps=1, learning_rate=0.02, **PIXELS)
    return train(job).folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return random_adapter(tiny(), tmp_path_factory.mktemp("adapter"), r=8, lora_alpha=16)


@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_the_printed_commands_load_the_trained_model_with_its_pixel_limits(
    tiny, run, flags, tmp_path
):
    base, out = tiny("qwen3_vl"), tmp_path / 'it\'s "$(out)"'
    model, processor, serve = follow(export(run, out, *flags))
    trained = logits(Policy(base, run / "adapter").model)
    torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=0)
    assert (trained - logits(load_reference(base))).abs().max() > 0.1
    images = [Image.new("RGB", (side, side)) for side in (32, 640)]
    assert processor.image_processor(images).image_grid_thw.tolist() == [[1, 6, 6], [1, 8, 8]]
    if flags:
        assert serve[:-2] == ["vllm", "serve", str(out), "--dtype", "float32"]
    else:
        assert serve[2:-3] == [
            *(str(base), "--enable-lora", "--max-lora-rank", "8"),
            *("--lora-modules", f"cohort={out}", "--mm-processor-kwargs"),
        ]
        assert json.loads(serve[-3]) == PIXELS


def test_a_checkpoint_alone_is_enough_and_so_is_an_exported_adapter(run, tmp_path):
    alone = (run / "checkpoints/step-1").rename(tmp_path / "alone")
    shutil.rmtree(run)
    export(alone, tmp_path / "adapter")
    assert same_adapter(tmp_path / "adapter", alone)
    export(tmp_path / "adapter", tmp_path / "merged", "--merge")
    size = transformers.AutoImageProcessor.from_pretrained(tmp_path / "merged").size
    assert [size["shortest_edge"], size["longest_edge"]] == list(PIXELS.values())


def test_an_unfinished_run_gives_its_newest_sound_checkpoint(run, tmp_path):
    first, second = run / "checkpoints/step-1", run / "checkpoints/step-2"
    shutil.rmtree(run / "adapter")
    export(run, tmp_path / "newest")
    assert same_adapter(tmp_path / "newest", second)
    assert not same_adapter(first, second)
    os.truncate(second / "adapter_model.safetensors", 100)
    assert "passing over the damaged checkpoint" in export(run, tmp_path / "sound").stderr
    assert same_adapter(tmp_path / "sound", first)
    assert "fails its checksum" in export(second, tmp_path / "none", code=2).stderr


def test_rank_8_with_alpha_16_merges_to_w_plus_2ba_in_every_shard(tiny, adapter, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    shutil.copytree(tiny(), base, ignore=shutil.ignore_patterns("*.safetensors"))
    load_reference(tiny()).save_pretrained(base, max_shard_size="150KB")
    model, tokenizer, _ = follow(export(adapter, out, "--merge", "--base", base))
    assert len(list(out.glob("*.safetensors"))) > 2
    torch.testing.assert_close(model.state_dict(), w_plus_2ba(base, adapter), atol=1e-7, rtol=0)
    original = transformers.AutoTokenizer.from_pretrained(base)
    assert tokenizer.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)


def test_a_wide_model_is_merged_without_being_held_in_memory(adapter, tmp_path):
    sizes = {"hidden_size": 328, "intermediate_size": 1000, "num_hidden_layers": 24}
    base = tiny_model("qwen3", tmp_path / "base", **sizes)
    wide = random_adapter(base, tmp_path / "adapter", r=8, lora_alpha=16)
    least = peak_bytes_of_export(adapter, tmp_path / "tiny", "--merge")
    peak = peak_bytes_of_export(wide, tmp_path / "out", "--merge")
    assert peak - least < (base / "model.safetensors").stat().st_size / 2
    torch.testing.assert_close(weights(tmp_path / "out"), w_plus_2ba(base, wide), atol=1e-7, rtol=0)


def test_some_modules_with_rslora_merge_as_in_peft(tiny, tmp_path):
    base = tiny("gemma3")
    random_adapter(base, tmp_path / "in", use_rslora=True, target_modules=["v_proj", "up_proj"])
    model, _, _ = follow(export(tmp_path / "in", tmp_path / "out", "--merge"))
    expected = Policy(base, tmp_path / "in").model.merge_and_unload().state_dict()
    torch.testing.assert_close(model.state_dict(), expected, atol=1e-7, rtol=0)


def test_an_update_that_bfloat16_would_round_away_is_kept_unless_a_flag_says_so(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    load_reference(base).bfloat16().save_pretrained(base)
    small = random_adapter(base, tmp_path / "small", size=1e-4)
    rounded = export(small, tmp_path / "rounded", "--merge", "--dtype=bfloat16")
    assert "--dtype float32" in rounded.stderr
    assert {tensor.dtype for tensor in weights(tmp_path / "rounded").values()} == {torch.bfloat16}
    exact = export(small, tmp_path / "exact", "--merge")
    assert follow(exact)[2][-2:] == ["--dtype", "float32"]
    expected = Policy(base, small).model.merge_and_unload().state_dict()
    torch.testing.assert_close(follow(exact)[0].state_dict(), expected, atol=1e-7, rtol=0)


def test_wrong_input_is_named_and_leaves_nothing(tiny, adapter, tmp_path):
    out = tmp_path / "out"

    def refusal(*arguments):
        errors = export(*arguments, code=2).stderr
        assert not out.exists()
        return errors

    assert "is not a folder" in refusal(tmp_path / "nowhere", out)
    assert "holds no adapter" in refusal(tmp_path, out)
    assert "--dtype needs --merge" in refusal(adapter, out, "--dtype=float32")
    assert "is in use" in refusal(adapter, tiny())
    assert "matches no linear layer" in refusal(adapter, out, "--base", tiny("qwen3_vl"))
    broken = shutil.copytree(tiny(), tmp_path / "broken")
    kept = {name: tensor for name, tensor in weights(broken).items() if "1.mlp.up" not in name}
    save_file(kept, broken / "model.safetensors")
    assert "lacks the tensor model.layers.1.mlp.up" in refusal(
        adapter, out, "--merge", "--base", broken
    )
    moved = random_adapter(shutil.copytree(tiny(), tmp_path / "gone"), tmp_path / "moved")
    shutil.rmtree(tmp_path / "gone")
    assert "--base" in refusal(moved, out)


def option(serve, name):
    return serve[serve.index(name) + 1]


@pytest.mark.parametrize(
    ("family", "earlier"),
    [
        ("qwen2_5_vl", {"model.language_model.": "model.", "model.visual.": "visual."}),
        (
            "gemma3_vision",
            {
                "model.language_model.": "language_model.model.",
                "model.vision_tower.": "vision_tower.vision_model.",
            },
        ),
    ],
)
def test_an_adapter_with_the_names_of_transformers_4_51_is_taken(tiny, tmp_path, family, earlier):
    base = tiny(family)
    present = random_adapter(base, tmp_path / "present", target_modules=["q_proj", "gate_proj"])
    old = shutil.copytree(present, tmp_path / "old")
    tensors = saved_adapter(present)
    for now, then in earlier.items():
        start = "base_model.model."
        tensors = {n.replace(start + now, start + then): t for n, t in tensors.items()}
    assert not tensors.keys() & saved_adapter(present).keys()
    save_file(tensors, old / "adapter_model.safetensors")
    config = json.loads((old / "adapter_config.json").read_text())
    config["target_modules"] = rf"({'|'.join(earlier.values())}).*\.(q|gate)_proj"
    (old / "adapter_config.json").write_text(json.dumps(config))

    model, _, serve = follow(export(old, tmp_path / "out"))
    assert same_adapter(tmp_path / "out", present)
    torch.testing.assert_close(logits(model), logits(Policy(base, present).model))
    job = write_job(tmp_path, base, lora={"init_from": old}, learning_rate=0, max_steps=1)
    assert same_adapter(train(job, "--workers=0").folder / "adapter", present)

    # vLLM's modules are named as the base's checkpoint names its tensors.
    assert "--enable-tower-connector-lora" in serve
    served = saved_adapter(Path(option(serve, "--lora-modules").removeprefix("cohort=")))
    tower = "model.visual.blocks." if family == "qwen2_5_vl" else "tower.vision_model.encoder."
    assert any(tower in name for name in served)


def test_vllm_renders_and_samples_as_the_job_did(tiny, tmp_path):
    settings = {"temperature": 0.7, "top_k": 5, "load_in_4bit": True, "stop_strings": ["it's"]}
    kwargs = {"enable_thinking": False}
    job = write_job(tmp_path, tiny(), max_steps=1, chat_template_kwargs=kwargs, **settings)
    run = train(job, "--workers=0").folder
    for flags in ([], ["--merge"]):
        printed = export(run, tmp_path / f"exported{len(flags)}", *flags).stdout
        notes, serve = printed.split("Load it in Python:")[0].split("vLLM:")
        serve = shlex.split(serve)
        assert json.loads(option(serve, "--default-chat-template-kwargs")) == kwargs
        sampling = {"temperature": 0.7, "top_p": 1, "top_k": 5, "repetition_penalty": 1}
        assert json.loads(option(serve, "--override-generation-config")) == sampling
        assert ("pip install vllm-bnb-plugin" in notes) == ("bitsandbytes" in serve) == (not flags)
        assert "it's" in notes


def test_vllm_is_not_told_to_run_deltanet_in_float32(tiny, tmp_path):
    adapter = random_adapter(tiny("qwen3_5"), tmp_path / "adapter")
    model, _, serve = follow(export(adapter, tmp_path / "out", "--merge", "--dtype=float32"))
    trained = logits(Policy(tiny("qwen3_5"), adapter).model)
    torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=0)
    assert serve[2] == str(tiny("qwen3_5")) and "float32" not in serve
    assert same_adapter(Path(option(serve, "--lora-modules").removeprefix("cohort=")), adapter)

"""Quantised copies of a tiny checkpoint, each with a plain copy of the same values."""

import json
import shutil

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file

from support.tiny_models import load_reference


def _copy_without_weights(model, folder):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))


def _save_plain(model, folder, weights):
    """With `weights` as the parameters of those names."""
    plain = load_reference(model)
    for name, weight in weights.items():
        plain.get_parameter(name).data = weight.float().contiguous()
    plain.save_pretrained(_copy_without_weights(model, folder))
    return folder


def nf4(model, folder, **settings):
    """By transformers and bitsandbytes, in several shards."""
    import bitsandbytes

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings
    )
    quantized = type(load_reference(model)).from_pretrained(
        model, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )
    quantized.save_pretrained(
        _copy_without_weights(model, folder / "stored"), max_shard_size="50kB"
    )
    values = {
        f"{name}.weight": bitsandbytes.functional.dequantize_4bit(
            module.weight.data, module.weight.quant_state
        )
        for name, module in quantized.named_modules()
        if isinstance(module, bitsandbytes.nn.Linear4bit)
    }
    return folder / "stored", _save_plain(model, folder / "plain", values)


def fp8(model, folder):
    """transformers needs a GPU to write this format, but reads it without one."""
    stored, tensors = _copy_without_weights(model, folder / "stored"), {}
    for name, tensor in load_file(model / "model.safetensors").items():
        tensors[name] = tensor
        if name.endswith("proj.weight"):
            blocks = tensor.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).view_as(tensor).to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, stored / "model.safetensors", {"format": "pt"})
    config = json.loads((stored / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (stored / "config.json").write_text(json.dumps(config))
    return stored, _as_transformers_reads(model, stored, folder / "plain")


def int4(model, folder):
    """By compressed-tensors."""
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    quantized = load_reference(model)
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*0.mlp.up_proj"])
    apply_quantization_config(quantized, config)
    for module in quantized.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.data.unflatten(1, (-1, 32)).abs().amax(2) / 7.5
    compressor = ModelCompressor.from_pretrained_model(
        quantized, quantization_format="pack-quantized"
    )
    compressor.compress_model(quantized)
    stored = _copy_without_weights(model, folder / "stored")
    quantized.save_pretrained(stored)
    compressor.update_config(stored)
    return stored, _as_transformers_reads(model, stored, folder / "plain")


def _as_transformers_reads(model, stored, folder):
    read = load_reference(stored)
    read(torch.tensor([[1]]))  # compressed-tensors unpacks in the first pass.
    weights = {
        name: p.data
        for name, p in read.named_parameters()
        if name.endswith(("proj", "proj.weight"))
    }
    return _save_plain(model, folder, weights)

"""Between a job, and the objects of transformers and PEFT that a script holds."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cohort._trainer.inputs import Inputs
from cohort._trainer.settings import Settings

_WRAPPER = "base_model.model."  # What a PeftModel puts before the names of tensors.


def load_processor(model: str, revision: str | None = None) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(model, revision=revision)


def name_model(name: str | os.PathLike[str]) -> str:
    return os.path.abspath(name) if os.path.exists(name) else os.fspath(name)


def _image_settings(processor: Any) -> Settings:
    """Those that a job has no setting for."""
    if not hasattr(processor, "image_processor"):
        return {}
    images = json.loads(processor.image_processor.to_json_string())
    size = {f"size.{name}": value for name, value in images.pop("size", {}).items()}
    free = ("_edge", "_pixels", "_type", "_class")
    return {name: value for name, value in (images | size).items() if not name.endswith(free)}


def processor_changes(processor: Any, job: Settings, inputs: Inputs) -> Settings:
    """The settings for what a script has changed in the model's own tokenizer or processor."""
    own = load_processor(job["model"], job.get("model_revision"))
    given_tokens, own_tokens = (getattr(side, "tokenizer", side) for side in (processor, own))
    for what, given, usual in (
        ("other tokens", given_tokens.get_vocab(), own_tokens.get_vocab()),
        ("another eos_token", given_tokens.eos_token, own_tokens.eos_token),
        ("another bos_token", given_tokens.bos_token, own_tokens.bos_token),
        ("other tokens around a text", given_tokens("a").input_ids, own_tokens("a").input_ids),
        *(
            (f"another {name}", value, _image_settings(own).get(name, value))
            for name, value in _image_settings(processor).items()
        ),
    ):
        if given != usual:
            raise ValueError(
                f"processing_class has {what} than the model's own. Save it with the model, and"
                " give that folder as the model."
            )
    changes = {}
    if isinstance(text := processor.chat_template, str) and text != own.chat_template:
        folder = inputs.keep("template", lambda to: (to / "chat.jinja").write_bytes(text.encode()))
        changes["chat_template"] = str(folder / "chat.jinja")
    if hasattr(processor, "image_processor"):
        for setting, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            if (area := processor.image_processor.size.get(edge)) != own.image_processor.size.get(
                edge
            ):
                changes[setting] = area
    return changes


def _adapted_layers(model: Any) -> dict[str, Any]:
    modules = () if model is None else model.named_modules()
    return {k: v for k, v in modules if hasattr(v, "base_layer") and ".base_layer" not in k}


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_adapter(model: Any) -> bool:
    """PEFT also leaves one in the model that it wraps, and so does load_adapter."""
    return bool(_adapted_layers(model))


def has_effect(model: Any) -> bool:
    return any(tensor.any() for name, tensor in model.named_parameters() if ".lora_B." in name)


def check_adapter(model: Any) -> None:
    for layer in _adapted_layers(model).values():
        if layer.active_adapters != ["default"] or layer.disable_adapters:
            raise ValueError('the model must have one active adapter, named "default".')
        if layer.merged:
            raise ValueError("the adapter is merged. Call unmerge_adapter or merge_and_unload.")
        if hasattr(layer, "parameter_name"):
            raise ValueError(
                "Cohort keeps experts and routers frozen. Leave them out of target_modules, or give"
                " the plain model and a peft_config."
            )
    tensors = dict(model.named_parameters()) if has_adapter(model) else {}
    learning = {name for name, tensor in tensors.items() if tensor.requires_grad}
    factors = {name for name in tensors if ".lora_" in name and ".default" in name}
    if learning and (odd := sorted(learning ^ factors)):
        raise ValueError(
            f"requires_grad is {odd[0] in learning} for {odd[0]}, but Cohort trains all of the"
            " adapter and nothing else."
        )


@contextlib.contextmanager
def _without_adapter(model: Any) -> Iterator[Any]:
    base = _unwrapped(model)
    layers = _adapted_layers(base)
    # After load_adapter, these make save_pretrained write the adapter alone, under PEFT's names.
    marks = {"_hf_peft_config_loaded": False, "_weight_conversions": None}
    were = {name: getattr(base, name, None) for name in marks if base._hf_peft_config_loaded}
    try:
        vars(base).update({name: marks[name] for name in were})
        for name, layer in layers.items():
            base.set_submodule(name, layer.get_base_layer())
        yield base
    finally:
        vars(base).update(were)
        for name, layer in layers.items():
            base.set_submodule(name, layer)


def save_base(model: Any, processor: Any, inputs: Inputs) -> str:
    """The script may have changed the weights, so their name cannot stand for them."""
    processor = processor or load_processor(model.name_or_path)

    def write(folder: Path) -> None:
        with _without_adapter(model) as base:
            base.save_pretrained(folder)
        processor.save_pretrained(folder)

    return str(inputs.keep_weights("model", write))


def write_adapter_weights(model: Any, folder: Path) -> None:
    import peft
    from safetensors.torch import save_file

    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False).items()
    named = {_WRAPPER + k.removeprefix(_WRAPPER): v.float().contiguous() for k, v in tensors}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def save_adapter(model: Any, inputs: Inputs) -> Settings:
    """Returns a job's `lora`, which starts from the model's adapter."""
    check_adapter(model)

    def write(folder: Path) -> None:
        write_adapter_weights(model, folder)
        model.peft_config["default"].save_pretrained(str(folder))

    folder = inputs.keep_weights("adapter", write)
    return {"init_from": str(folder), "lora_dropout": model.peft_config["default"].lora_dropout}


def with_new_adapter(model: Any, lora: Settings) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(**lora, task_type="CAUSAL_LM"))


def with_adapter(model: Any, adapter: Path) -> Any:
    """Puts the adapter in the script's own model, as training with TRL would have."""
    import peft

    if not has_adapter(model):
        base = _unwrapped(model)
        training = base.training
        return peft.PeftModel.from_pretrained(base, str(adapter), is_trainable=True).train(training)
    tensors = peft.load_peft_weights(str(adapter), device="cpu")
    if not isinstance(model, peft.PeftModel):
        tensors = {name.removeprefix(_WRAPPER): tensor for name, tensor in tensors.items()}
    peft.set_peft_model_state_dict(model, tensors)
    return model


def load_base(record: Settings) -> Any:
    """`record` is a job, or an adapter's cohort.json."""
    import transformers

    options = {"revision": record.get("model_revision")}
    config = transformers.AutoConfig.from_pretrained(record["model"], **options)
    if record.get("load_in_4bit") and not hasattr(config, "quantization_config"):
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            llm_int8_skip_modules=["lm_head", "model.visual", "model.vision_tower"],
        )
    kind = "ImageTextToText" if hasattr(config, "vision_config") else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(record["model"], **options)

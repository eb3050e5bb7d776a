"""Between a job, and the objects of transformers and PEFT that a script holds."""

import contextlib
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


def processor_changes(processor: Any, job: Settings, inputs: Inputs) -> Settings:
    """The settings for what a script has changed in the model's own tokenizer or processor."""
    own = load_processor(job["model"], job.get("model_revision"))
    given_tokens, own_tokens = (getattr(side, "tokenizer", side) for side in (processor, own))
    for what, given, usual in (
        ("other tokens", given_tokens.get_vocab(), own_tokens.get_vocab()),
        ("another eos_token", given_tokens.eos_token, own_tokens.eos_token),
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


def has_adapter(model: Any) -> bool:
    """PEFT also leaves one in the model that it wraps, and so does load_adapter."""
    return bool(getattr(model, "peft_config", None))


@contextlib.contextmanager
def _without_adapter(model: Any) -> Iterator[Any]:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    layers = {
        name: layer
        for name, layer in base.named_modules()
        if hasattr(layer, "base_layer") and ".base_layer" not in name
    }
    if any(layer.merged for layer in layers.values()):
        raise ValueError("the model's adapter is merged. Call unmerge_adapter or merge_and_unload.")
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

    return str(inputs.keep("model", write))


def save_adapter(model: Any, inputs: Inputs) -> Settings:
    """Returns a job's `lora`, which starts from the model's adapter."""
    import peft
    from safetensors.torch import save_file

    layers = (layer for layer in model.modules() if hasattr(layer, "base_layer"))
    if any(layer.active_adapters != ["default"] for layer in layers):
        raise ValueError('the model must have one active adapter, named "default".')

    def write(folder: Path) -> None:
        tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False).items()
        named = {_WRAPPER + k.removeprefix(_WRAPPER): v.contiguous() for k, v in tensors}
        save_file(named, folder / "adapter_model.safetensors")
        model.peft_config["default"].save_pretrained(str(folder))

    folder = inputs.keep("adapter", write)
    return {"init_from": str(folder), "lora_dropout": model.peft_config["default"].lora_dropout}


def with_new_adapter(model: Any, lora: Settings) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(**lora, task_type="CAUSAL_LM"))


def with_adapter(model: Any, adapter: Path) -> Any:
    """Puts the adapter in the script's own model, as training with TRL would have."""
    import peft

    if not has_adapter(model):
        return peft.PeftModel.from_pretrained(model, str(adapter))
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

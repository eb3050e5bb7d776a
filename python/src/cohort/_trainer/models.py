"""Between a job, and the objects of transformers and PEFT that a script holds."""

import os
from pathlib import Path
from typing import Any

from cohort._trainer.inputs import Inputs
from cohort._trainer.settings import Settings


def load_processor(model: str, revision: str | None = None) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(model, revision=revision)


def name_model(name: str | os.PathLike[str]) -> str:
    return os.path.abspath(name) if os.path.exists(name) else os.fspath(name)


def processor_changes(processor: Any, job: Settings, inputs: Inputs) -> Settings:
    """The settings for what a script has changed in the model's own tokenizer or processor."""
    own = load_processor(job["model"], job.get("model_revision"))
    given_tokens, own_tokens = (getattr(side, "tokenizer", side) for side in (processor, own))
    if given_tokens.get_vocab() != own_tokens.get_vocab():
        raise ValueError(
            "processing_class has other tokens than the model's own. Save it with the model, and"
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


def save_model(model: Any, processor: Any, inputs: Inputs) -> Settings:
    """The script may have changed the weights, so their name cannot stand for them."""
    has_adapter = hasattr(model, "peft_config")
    base = model.get_base_model() if has_adapter else model
    processor = processor or load_processor(base.name_or_path)

    def write(folder: Path) -> None:
        tensors = base.state_dict().items()
        plain = {k.replace(".base_layer.", "."): v for k, v in tensors if ".lora_" not in k}
        base.save_pretrained(folder, state_dict=plain)
        processor.save_pretrained(folder)

    job: Settings = {"model": str(inputs.keep("model", write))}
    if has_adapter:
        if model.active_adapters != ["default"]:
            raise ValueError('the model must have one active adapter, named "default".')
        job["lora"] = {
            "init_from": str(inputs.keep("adapter", lambda to: model.save_pretrained(str(to)))),
            "lora_dropout": model.peft_config["default"].lora_dropout,
        }
    return job


def with_adapter(model: Any, adapter: Path) -> Any:
    """Puts the adapter in the script's own model, as training with TRL would have."""
    import peft

    if not isinstance(model, peft.PeftModel):
        return peft.PeftModel.from_pretrained(model, str(adapter))
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(adapter), device="cpu"))
    return model


def load_base(record: Settings) -> Any:
    """`record` is an adapter's cohort.json."""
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

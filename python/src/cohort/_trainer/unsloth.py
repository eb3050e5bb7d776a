"""Unsloth's way to name a model and its adapter. No weight is loaded in the script."""

import os
from pathlib import Path
from typing import Any

from cohort._trainer import models, output, program
from cohort._trainer.settings import Settings

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_FEED_FORWARD = ["gate_proj", "up_proj", "down_proj"]
_UNSLOTH_WITHOUT_EFFECT = {
    "device_map",
    "fast_inference",
    "float8_kv_cache",
    "gpu_memory_utilization",
    "max_lora_rank",
    "max_seq_length",
    "offload_embedding",
    "random_state",
    "temporary_location",
    "trust_remote_code",
    "use_exact_model_name",
    "use_gradient_checkpointing",
}


def is_bfloat16_supported() -> bool:
    """Every card that Cohort runs on has it."""
    return True


def _that_matter(options: Settings) -> Settings:
    kept = {k: v for k, v in options.items() if v is not None and k not in _UNSLOTH_WITHOUT_EFFECT}
    return {name: value for name, value in kept.items() if not name.startswith("unsloth_")}


class NamedModel:
    """Stands for a model in a trainer's arguments, and saves what that has trained."""

    def __init__(self, job: Settings) -> None:
        self.job = job
        self.trained: output.Trained | None = None

    def _export(self, folder: str | os.PathLike[str], merge: bool) -> None:
        if not program.is_first_process():
            return
        if self.trained is None:
            raise ValueError("this model has not been trained yet.")
        self.trained.export(Path(folder), merge)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        self._export(save_directory, merge=False)

    save_lora = save_pretrained

    def save_pretrained_merged(
        self,
        save_directory: str | os.PathLike[str],
        tokenizer: Any = None,
        save_method: str = "merged_16bit",
    ) -> None:
        if save_method not in ("merged_16bit", "lora"):
            raise ValueError(f"save_method is {save_method!r} but must be merged_16bit or lora.")
        self._export(save_directory, merge=save_method != "lora")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"this model is only a name for the trainer, and has no {name}. After training, use"
            " trainer.model, `cohort chat` or `cohort serve`."
        )


class FastModel:
    @staticmethod
    def from_pretrained(
        model_name: str,
        dtype: Any = None,
        load_in_4bit: bool = True,
        revision: str | None = None,
        full_finetuning: bool = False,
        token: str | None = None,
        **options: Any,
    ) -> tuple[NamedModel, Any]:
        if full_finetuning:
            raise ValueError("Cohort trains only LoRA. Remove full_finetuning.")
        if os.path.isfile(os.path.join(model_name, "adapter_config.json")):
            raise ValueError(
                f"{model_name} is an adapter. Load its base, and in place of get_peft_model give"
                f' the config lora={{"init_from": "{os.path.abspath(model_name)}"}}.'
            )
        if token:
            raise ValueError("token is not passed on. Set HF_TOKEN, or run `hf auth login`.")
        if options.pop("load_in_16bit", False):
            load_in_4bit = False
        job = {"model": models.name_model(model_name), "model_revision": revision}
        job |= {"dtype": dtype and str(dtype).removeprefix("torch.")}
        model = NamedModel(_that_matter({**job, "load_in_4bit": load_in_4bit, **options}))
        return model, models.load_processor(model.job["model"], revision)

    @staticmethod
    def get_peft_model(
        model: NamedModel,
        r: int = 16,
        target_modules: Any = None,
        lora_alpha: float = 16,
        finetune_vision_layers: bool = False,
        finetune_language_layers: bool = True,
        finetune_attention_modules: bool = True,
        finetune_mlp_modules: bool = True,
        **options: Any,
    ) -> NamedModel:
        whole_decoder = finetune_attention_modules and finetune_mlp_modules
        if target_modules is not None:
            targets = target_modules
        elif finetune_language_layers and whole_decoder:
            targets = "all-linear" if finetune_vision_layers else None
        else:
            targets = _ATTENTION * finetune_attention_modules + _FEED_FORWARD * finetune_mlp_modules
            targets = targets * finetune_language_layers + ["vision"] * finetune_vision_layers
        lora = {"r": r, "lora_alpha": lora_alpha, "target_modules": targets}
        job = model.job | {"lora": _that_matter(lora | options)}
        if model.trained is None:
            return NamedModel(job)
        if job != model.job:
            raise ValueError("the model has another adapter, which is trained. Load it afresh.")
        return model

    @staticmethod
    def for_training(model: NamedModel) -> NamedModel:
        return model


FastLanguageModel = FastModel


class FastVisionModel(FastModel):
    @staticmethod
    def get_peft_model(model: NamedModel, *arguments: Any, **options: Any) -> NamedModel:
        options.setdefault("finetune_vision_layers", True)
        return FastModel.get_peft_model(model, *arguments, **options)

"""Unsloth's way to name a model and its adapter. No weight is loaded in the script."""

import os
from pathlib import Path
from typing import Any

from cohort._trainer import models, output, program, without_effect
from cohort._trainer.settings import Settings

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_FEED_FORWARD = ["gate_proj", "up_proj", "down_proj"]
_USUAL_RANDOM_STATE = 3407


def is_bfloat16_supported() -> bool:
    """Every card that Cohort runs on has it."""
    return True


def _that_matter(options: Settings) -> Settings:
    return without_effect.leave_out(without_effect.OF_UNSLOTH, options)


def _targets(given: Any, vision: bool, attention: bool, feed_forward: bool) -> Any:
    """None is all of the decoder's modules."""
    if given in (None, "all-linear"):
        if attention and feed_forward:
            return "all-linear" if vision else None
        given = _ATTENTION + _FEED_FORWARD
    elif attention and feed_forward and not vision:
        return given
    names = [given] if isinstance(given, str) else given
    targets = [name for name in names if (feed_forward if name in _FEED_FORWARD else attention)]
    if not (targets := targets + ["vision"] * vision):
        raise ValueError("the finetune_ arguments leave none of target_modules to train.")
    return targets


class NamedModel:
    """Stands for a model in a trainer's arguments, and saves what that has trained."""

    def __init__(self, job: Settings, overruled_targets: Any = None) -> None:
        self.job = job
        self.overruled_targets = overruled_targets  # If the finetune_ arguments changed them.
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
        max_seq_length: int | None = None,
        dtype: Any = None,
        load_in_4bit: bool = True,
        *,
        revision: str | None = None,
        full_finetuning: bool = False,
        token: str | None = None,
        **options: Any,
    ) -> tuple[NamedModel, Any]:
        """No row is cut to `max_seq_length`. Memory is planned from the rows themselves."""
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
        if options.get("random_state") == _USUAL_RANDOM_STATE:
            del options["random_state"]
        model = NamedModel(_that_matter({**job, "load_in_4bit": load_in_4bit, **options}))
        return model, models.load_processor(model.job["model"], revision)

    @staticmethod
    def get_peft_model(
        model: NamedModel,
        r: int = 16,
        target_modules: Any = None,
        lora_alpha: float = 16,
        lora_dropout: float | None = None,
        *,
        random_state: int = _USUAL_RANDOM_STATE,
        max_seq_length: int | None = None,
        finetune_vision_layers: bool | None = None,
        finetune_language_layers: bool = True,
        finetune_attention_modules: bool = True,
        finetune_mlp_modules: bool = True,
        **options: Any,
    ) -> NamedModel:
        if finetune_vision_layers is None:
            finetune_vision_layers = target_modules == "all-linear"
        targets = _targets(
            target_modules,
            finetune_vision_layers,
            finetune_language_layers and finetune_attention_modules,
            finetune_language_layers and finetune_mlp_modules,
        )
        lora = {"r": r, "lora_alpha": lora_alpha, "target_modules": targets}
        job = model.job | {"lora": _that_matter(lora | {"lora_dropout": lora_dropout} | options)}
        if random_state != _USUAL_RANDOM_STATE:
            job["random_state"] = random_state
        if model.trained is None:
            return NamedModel(job, None if targets == target_modules else target_modules)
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
        if options.get("target_modules", arguments[1] if arguments[1:] else None) is None:
            options.setdefault("finetune_vision_layers", True)
        return FastModel.get_peft_model(model, *arguments, **options)

"""Settings under the names, and with the defaults, of TRL and PEFT."""

from types import SimpleNamespace
from typing import Any, ClassVar

_TRAINING_DEFAULTS = {
    "output_dir": "trainer_output",
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "logging_steps": 10,
    "eval_strategy": "no",
    "save_strategy": "steps",
    "save_steps": 500,
    "seed": 42,
}


class FullTrainingRate(float):
    """TRL's default learning_rate, as against the same number from a script."""


class Config(SimpleNamespace):
    """It takes any keyword. The trainer checks them all when it is made."""

    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, **settings: Any) -> None:
        unset = {name for name, value in settings.items() if value is None}
        kept = unset.intersection(self.defaults) - {"max_completion_length"}
        super().__init__(**self.defaults | {k: v for k, v in settings.items() if k not in kept})


class GRPOConfig(Config):
    defaults: ClassVar = _TRAINING_DEFAULTS | {
        "learning_rate": FullTrainingRate(1e-6),
        "num_generations": 8,
        "max_completion_length": 512,
        "max_staleness": 0,
    }

    def __init__(self, output_dir: Any = None, **settings: Any) -> None:
        super().__init__(output_dir=output_dir, **settings)


class SFTConfig(Config):
    defaults: ClassVar = _TRAINING_DEFAULTS | {
        "learning_rate": FullTrainingRate(2e-5),
        "assistant_only_loss": False,
        "dataset_text_field": "text",
    }

    def __init__(self, output_dir: Any = None, **settings: Any) -> None:
        super().__init__(output_dir=output_dir, **settings)


class LoraConfig(Config):
    defaults: ClassVar = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}

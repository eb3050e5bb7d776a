"""Cohort, a GRPO trainer: TRL's trainers, and the job client.

cohort.reward_server serves reward functions.
"""

import importlib
from typing import TYPE_CHECKING

_MODULES = {
    "cohort.client": ["Client", "CohortError", "Job", "JobError"],
    "cohort._trainer.configs": ["GRPOConfig", "LoraConfig", "SFTConfig"],
    "cohort._trainer.program": ["TrainingError"],
    "cohort._trainer.trainers": ["GRPOTrainer", "SFTTrainer"],
    "cohort._trainer.unsloth": [
        "FastLanguageModel",
        "FastModel",
        "FastVisionModel",
        "is_bfloat16_supported",
    ],
}

if TYPE_CHECKING:
    from cohort._trainer.configs import GRPOConfig as GRPOConfig
    from cohort._trainer.configs import LoraConfig as LoraConfig
    from cohort._trainer.configs import SFTConfig as SFTConfig
    from cohort._trainer.program import TrainingError as TrainingError
    from cohort._trainer.trainers import GRPOTrainer as GRPOTrainer
    from cohort._trainer.trainers import SFTTrainer as SFTTrainer
    from cohort._trainer.unsloth import FastLanguageModel as FastLanguageModel
    from cohort._trainer.unsloth import FastModel as FastModel
    from cohort._trainer.unsloth import FastVisionModel as FastVisionModel
    from cohort._trainer.unsloth import is_bfloat16_supported as is_bfloat16_supported
    from cohort.client import Client as Client
    from cohort.client import CohortError as CohortError
    from cohort.client import Job as Job
    from cohort.client import JobError as JobError
else:
    __all__ = [name for names in _MODULES.values() for name in names]

    # The processes that run a reward import this package too, and have no use for gRPC.
    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'cohort' has no attribute {name!r}")

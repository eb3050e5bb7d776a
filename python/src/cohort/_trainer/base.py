"""What the two trainers share."""

import json
import os
import re
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from cohort._trainer import models, output, program, settings
from cohort._trainer.configs import Config
from cohort._trainer.inputs import Inputs
from cohort._trainer.progress import Progress, TrainerState
from cohort._trainer.settings import Settings
from cohort._trainer.unsloth import NamedModel

# Each is accepted while it is empty.
_REFUSED_ARGUMENTS = {
    "callbacks": "Use report_to, or read trainer.state.log_history afterwards.",
    "optimizers": "The optimizer is AdamW. Use learning_rate and lr_scheduler_type.",
    "optimizer_cls_and_kwargs": "The optimizer is AdamW. Use learning_rate and adam_beta1.",
    "reward_processing_classes": "Call the reward model inside a reward function.",
    "rollout_func": "Use tools or environment_factory, or a job with an agent.",
    "data_collator": "Rows are packed by Cohort, with their images. Use assistant_only_loss.",
    "compute_loss_func": "The loss is the negative log-likelihood.",
    "compute_metrics": "Use a job with held-out rows and rewards.",
    "preprocess_logits_for_metrics": "No logits are kept.",
}


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


def _count_processes() -> int:
    """Those that torchrun or accelerate has started. The first trains for them all."""
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if int(os.environ.get("LOCAL_WORLD_SIZE", processes)) != processes:
        raise ValueError("a trainer runs on one machine. For several, deploy Cohort's service.")
    return processes


class Trainer:
    """`job` holds the settings that `cohort train` will get, and `flags` its flags."""

    config_type: type[Config]

    def __init__(self, model: Any, args: Any, arguments: Settings) -> None:
        self.args = self.config_type() if args is None else args
        if not isinstance(self.args, self.config_type):
            raise TypeError(f"args must be cohort.{self.config_type.__name__}. Change its import.")
        self.state = TrainerState()
        self.processing_class = arguments.pop("processing_class") or arguments.pop(
            "tokenizer", None
        )
        self.train_dataset = arguments.pop("train_dataset")
        self.eval_dataset = arguments.pop("eval_dataset")
        self._model = model
        self._loaded: Any = None if isinstance(model, str | os.PathLike | NamedModel) else model
        self._folder = Path(self.args.output_dir).expanduser().absolute()
        self._inputs = Inputs(self._folder / "inputs")
        if self.train_dataset is None:
            raise ValueError("train_dataset is missing.")
        self.job = settings.given_settings(self.args)
        loading = {"quantization_config": arguments.pop("quantization_config")}
        settings.translate_loading(self.job, self.job.pop("model_init_kwargs", {}) | loading)
        self.job = settings.plain(self.job) | {"output_dir": str(self._folder)}
        self.flags = ["--device=cpu"] if self.job.pop("use_cpu", False) else []
        self._resume = self.job.pop("resume_from_checkpoint", None)
        peft_config = arguments.pop("peft_config")
        for name, value in arguments.items():
            if name not in _REFUSED_ARGUMENTS:
                raise TypeError(f"{name} is no argument of a trainer. Give settings in args.")
            if any(value) if isinstance(value, list | tuple) else value is not None:
                raise ValueError(f"Cohort cannot use {name}. {_REFUSED_ARGUMENTS[name]}")
        if self.is_world_process_zero():
            self._write_job(peft_config)

    def _translate(self) -> None:
        """Adds the method's own settings to the job, and may replace the datasets."""
        raise NotImplementedError

    def _write_job(self, peft_config: Any) -> None:
        job = self.job
        is_unsloths = isinstance(self._model, NamedModel)
        job["prompts_per_step"] = settings.rows_in_a_step(job, _count_processes(), is_unsloths)
        settings.translate_optimizer(job)
        rows = self.train_dataset
        count = len(rows) if hasattr(rows, "__len__") and not isinstance(rows, str) else None
        if count is None and job["max_steps"] <= 0 and not isinstance(rows, str | os.PathLike):
            raise ValueError("train_dataset has no length, so give max_steps.")
        evaluate_every = settings.translate_schedule(job, count, self.args.logging_steps)
        if evaluate_every is not None and self.eval_dataset is None:
            raise ValueError("eval_strategy asks for evaluation, but eval_dataset is missing.")
        job["dataset"] = job.get("dataset", {})
        job["eval"] = job.get("eval", {}) | {"every_steps": evaluate_every}
        self._translate()
        most = job["max_steps"] * job["prompts_per_step"]
        job["dataset"]["path"] = self._inputs.rows(self.train_dataset, max(most, 0))
        if evaluate_every is None:
            del job["eval"]
        else:
            job["eval"]["path"] = self._inputs.rows(self.eval_dataset, None)
        self._add_model(peft_config)
        self._run("check", "--settings-only")

    def _add_model(self, peft_config: Any) -> None:
        job, model = self.job, self._model
        if self._loaded is not None:
            job |= models.save_model(model, self.processing_class, self._inputs)
        else:
            job |= (
                model.job if isinstance(model, NamedModel) else {"model": models.name_model(model)}
            )
            if self.processing_class is not None:
                job |= models.processor_changes(self.processing_class, job, self._inputs)
        if peft_config is not None:
            if "lora" in job:
                raise ValueError("the model already has an adapter. Remove peft_config.")
            job["lora"] = settings.translate_lora(peft_config)
        elif "lora" not in job:
            warnings.warn(
                "there is no peft_config, so Cohort trains a LoRA adapter of rank 16 where TRL"
                " would train all weights. An adapter wants about ten times the learning_rate.",
                stacklevel=2,
            )
        if job.pop("disable_dropout", False):
            job["lora"] = job.get("lora", {}) | {"lora_dropout": 0}

    def _run(self, command: str, *flags: str, **options: Any) -> None:
        text = json.dumps(settings.plain(self.job), indent=1, ensure_ascii=False).encode()
        file = self._inputs.keep("job", lambda to: (to / "job.json").write_bytes(text)) / "job.json"
        try:
            program.run(command, file, *flags, **options)
        except program.TrainingError as error:
            cause = re.sub(rf"{re.escape(str(file))}(:\d+| line \d+)*:? ?", "", str(error))
            if command == "check" and error.exit_code == 2:
                raise ValueError(cause) from None
            raise program.TrainingError(cause, error.exit_code) from None

    def is_world_process_zero(self) -> bool:
        return os.environ.get("RANK", "0") == "0"

    def _prepare_folder(self, resume: Any) -> None:
        checkpoints = self._folder / "checkpoints"
        steps = [
            int(path.name[5:]) for path in checkpoints.glob("step-*") if path.name[5:].isdigit()
        ]
        if not resume:
            if aside := output.set_earlier_run_aside(self._folder):
                print(f"The earlier run in {self._folder} has moved to {aside.name}.")
        elif not steps:
            raise ValueError(f"there is no checkpoint to resume from in {checkpoints}.")
        elif resume is not True and Path(resume).absolute() != checkpoints / f"step-{max(steps)}":
            raise ValueError("only the newest checkpoint in output_dir can be resumed. Pass True.")

    def train(self, resume_from_checkpoint: Any = None) -> TrainOutput:
        self.state = TrainerState()
        began = time.monotonic()
        if isinstance(self._model, NamedModel):
            self._model.run = self._folder
        if self.is_world_process_zero():
            self._prepare_folder(
                self._resume if resume_from_checkpoint is None else resume_from_checkpoint
            )
            progress, finished = (
                Progress(self.state, bool(getattr(self.args, "disable_tqdm", False))),
                False,
            )
            try:
                self._run("train", "--json", *self.flags, on_line=progress.show)
                finished = True
            finally:
                progress.close(finished)
                if self._loaded is not None and any(self._folder.glob("checkpoints/step-*")):
                    self._load_adapter()
        losses = [entry["loss"] for entry in self.state.log_history if "loss" in entry]
        loss = sum(losses) / len(losses) if losses else 0.0
        metrics = {"train_runtime": time.monotonic() - began, "train_loss": loss}
        return TrainOutput(self.state.global_step, loss, metrics)

    def _load_adapter(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            program.run("export", self._folder, scratch)
            if self._loaded is None:
                self._loaded = models.load_base(
                    json.loads(Path(scratch, "cohort.json").read_text())
                )
            self._loaded = models.with_adapter(self._loaded, Path(scratch))

    @property
    def model(self) -> Any:
        """The trained model for transformers. One that was given by name is loaded at first use."""
        if self._loaded is None:
            self._load_adapter()
        return self._loaded

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Writes the adapter as PEFT does, with the tokenizer and a model card."""
        if self.is_world_process_zero():
            output.export(self._folder, Path(output_dir or self._folder), merge=False)

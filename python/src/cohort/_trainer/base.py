"""What the two trainers share."""

import copy
import json
import os
import re
import time
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from cohort._trainer import output, overrides, program, resuming, row_files, settings
from cohort._trainer.configs import Config, FullTrainingRate
from cohort._trainer.inputs import Inputs
from cohort._trainer.progress import Progress, TrainerState
from cohort._trainer.script_model import ScriptModel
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


def _count_rows(rows: Any) -> int | None:
    return len(rows) if hasattr(rows, "__len__") and not isinstance(rows, str) else None


def _refuse(name: str) -> ValueError:
    return ValueError(f"Cohort cannot use {name}. {_REFUSED_ARGUMENTS[name]}")


class Trainer:
    """`job` shows the settings for `cohort train`, which each call derives from the attributes."""

    config_type: type[Config]
    _lora_rate: float  # A job's default learning_rate.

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
        self._is_unsloths = isinstance(model, NamedModel)
        self._quantization = arguments.pop("quantization_config")
        peft_config = arguments.pop("peft_config")
        for name, value in arguments.items():
            if name not in _REFUSED_ARGUMENTS:
                raise TypeError(f"{name} is no argument of a trainer. Give settings in args.")
            if any(value) if isinstance(value, list | tuple) else value is not None:
                raise _refuse(name)
        self._model = ScriptModel(model, peft_config, settings.given_settings(self.args))
        self._written_rows: dict[tuple[Any, ...], tuple[Any, str]] = {}
        self.job: Settings = {}
        self._made: Settings = {}
        if self.is_world_process_zero():
            self._make_job()
            self._run("check", "--settings-only")
            if self._model.stands_for_all_weights:
                warnings.warn(
                    "there is no peft_config, so Cohort trains a LoRA adapter of rank 16, at a"
                    f" learning_rate of {self.job['learning_rate']:g}, where TRL would train all"
                    " weights.",
                    stacklevel=3,
                )

    def __setattr__(self, name: str, value: Any) -> None:
        overrides.check_attribute(name)
        super().__setattr__(name, value)

    @property
    def _folder(self) -> Path:
        return Path(self.args.output_dir).expanduser().absolute()

    @property
    def _inputs(self) -> Inputs:
        return Inputs(self._folder)

    def _translate(self, job: Settings) -> None:
        """Adds the method's own settings."""
        raise NotImplementedError

    def _as_rows(self, dataset: Any) -> Any:
        return dataset

    def _write_rows(self, rows: Any, most: int | None) -> str:
        """Only a list is read again, as other datasets may be large, or random in each pass."""
        size = most if (count := _count_rows(rows)) is None else count
        field = getattr(self.args, "dataset_text_field", None)
        key = id(rows), getattr(rows, "_fingerprint", None), size, field
        _, path = self._written_rows.get(key, (None, ""))
        if isinstance(rows, list) or not os.path.exists(path):
            path = row_files.write(self._inputs, self._as_rows(rows), most)
            self._written_rows[key] = rows, path  # While it is held, no other has its id.
        return path

    def _given_settings(self) -> Settings:
        overrides.check_config(self.args)
        job = settings.given_settings(self.args)
        overrides.check_trainer(type(self), Trainer, job["eval_strategy"] != "no")
        if self._model.stands_for_all_weights:
            job["learning_rate"] = self._rate_for_lora(job["learning_rate"])
        settings.translate_loading(job, job.pop("model_init_kwargs", {}))
        settings.translate_loading(job, {"quantization_config": self._quantization})
        for name in ("use_cpu", "resume_from_checkpoint", "disable_dropout"):
            job.pop(name, None)
        return dict(settings.plain(job), output_dir=str(self._folder))

    def _rate_for_lora(self, given: float) -> float:
        """For a script that was written to train all weights."""
        if isinstance(given, FullTrainingRate):
            return self._lora_rate
        if 0 < float(given) < self._lora_rate / 2:
            raise ValueError(
                f"learning_rate is {given}, which suits training all weights, but Cohort trains a"
                f" LoRA adapter, which would learn little. Remove it to get {self._lora_rate:g}, or"
                ' to keep it add: peft_config=LoraConfig(r=16, target_modules="all-linear")'
            )
        return given

    def _make_job(self, held_out: Any = None) -> None:
        """With `held_out`, the job has those rows to evaluate, whatever the eval_strategy."""
        if self.job != self._made:
            raise ValueError("trainer.job was changed. Change trainer.args, which takes its names.")
        if (rows := self.train_dataset) is None:
            raise ValueError("train_dataset is missing.")
        job = self._given_settings()
        job["prompts_per_step"] = settings.rows_in_a_step(
            job, _count_processes(), self._is_unsloths
        )
        settings.translate_optimizer(job)
        count = _count_rows(rows)
        if count is None and job["max_steps"] <= 0 and not isinstance(rows, str | os.PathLike):
            raise ValueError("train_dataset has no length, so give max_steps.")
        dataset, evaluation = job.setdefault("dataset", {}), job.setdefault("eval", {})
        if "path" in dataset or "path" in evaluation:
            raise ValueError("args has a path of rows. Give it as train_dataset or eval_dataset.")
        every = settings.translate_schedule(job, count, self.args.logging_steps)
        if every is not None:
            settings.assign(evaluation, "every_steps", every, "eval_strategy")
        if held_out is None and not {"every_steps", "split"}.isdisjoint(evaluation):
            held_out = self.eval_dataset
            if held_out is None:
                raise ValueError("eval_strategy or eval asks to evaluate. Give an eval_dataset.")
        self._translate(job)
        settings.check_best_metric(job)
        most = job["max_steps"] * job["prompts_per_step"]
        dataset["path"] = self._write_rows(rows, max(most, 0))
        if held_out is None:
            del job["eval"]
        else:
            evaluation["path"] = self._write_rows(held_out, None)
        self._model.outline(job, self.processing_class, self._inputs)
        if job.pop("bf16", True) is False and not job.get("fp16"):
            job.setdefault("dtype", "float32")
        self._set_job(job)

    def _earlier_settings(self) -> Settings:
        """What releases before 0.3.0 made of this script, as `resuming.as_stored` takes it."""
        given = settings.given_settings(self.args)
        earlier: Settings = {}
        if "use_bias_correction_kl" in self.job:
            earlier["use_bias_correction_kl"] = False
        if given.get("vllm_importance_sampling_mode") == "token_truncate":
            earlier |= {"ratio_baseline": "sampler", "importance_cap": 2}
        earlier = {name: value for name, value in earlier.items() if name not in given}
        earlier["seed"] = given["seed"]
        if "train_sampling_strategy" in given:
            earlier["shuffle_dataset"] = given["train_sampling_strategy"] != "sequential"
        is_default_rate = isinstance(given["learning_rate"], FullTrainingRate)
        if self._model.stands_for_all_weights and is_default_rate:
            earlier["learning_rate"] = ...
        if (targets := self._model.overruled_targets) is not None:
            earlier["target_modules"] = targets
        return earlier

    def _set_job(self, job: Settings) -> None:
        if getattr(self.args, "disable_dropout", False):
            job["lora"] = job.get("lora", {}) | {"lora_dropout": 0}
        self.job, self._made = copy.deepcopy(job), job

    def _add_weights(self, resumed: Path | None = None) -> None:
        self._set_job(self.job | self._model.weights(self.processing_class, self._inputs, resumed))

    def _run(self, command: str, *flags: str, **options: Any) -> None:
        text = json.dumps(settings.plain(self.job), indent=1, ensure_ascii=False).encode()
        file = self._inputs.keep("job", lambda to: (to / "job.json").write_bytes(text)) / "job.json"
        if command != "check" and getattr(self.args, "use_cpu", False):
            flags = (*flags, "--device=cpu")
        try:
            program.run(command, file, *flags, **options)
        except program.TrainingError as error:
            cause = re.sub(rf"{re.escape(str(file))}(:\d+| line \d+)*:? ?", "", str(error))
            if command == "check" and error.exit_code == 2:
                raise ValueError(cause) from None
            raise program.TrainingError(cause, error.exit_code) from None

    def is_world_process_zero(self) -> bool:
        return program.is_first_process()

    def _prepare_folder(self, resume: Any) -> None:
        newest = output.newest_checkpoint(self._folder)
        if not resume:
            if aside := output.set_earlier_run_aside(self._folder):
                print(f"The earlier run in {self._folder} has moved to {aside.name}.")
        elif newest is None:
            raise ValueError(f"resume_from_checkpoint finds no checkpoint in {self._folder}.")
        elif resume is not True and Path(resume).absolute() != newest:
            raise ValueError("only the newest checkpoint in output_dir can be resumed. Pass True.")

    def train(self, resume_from_checkpoint: Any = None) -> TrainOutput:
        self.state = TrainerState()
        began = time.monotonic()
        losses: list[float] = []
        if self.is_world_process_zero():
            if (resume := resume_from_checkpoint) is None:
                resume = getattr(self.args, "resume_from_checkpoint", None)
            self._make_job()
            if resume:
                self._set_job(resuming.as_stored(self.job, self._folder, self._earlier_settings()))
            self._add_weights(self._folder if resume else None)
            self._run("check", "--settings-only")
            self._prepare_folder(resume)
            hidden = bool(getattr(self.args, "disable_tqdm", False))
            progress = Progress(self.state, self._folder, hidden)
            losses = progress.losses
            finished = False
            try:
                self._run("train", "--json", on_line=progress.show)
                finished = True
            finally:
                progress.close(finished)
                if finished or progress.saved is not None:
                    self._model.take_result(self._folder, self.job)
        seconds, loss = time.monotonic() - began, sum(losses) / max(len(losses), 1)
        rows = len(losses) * self.job.get("prompts_per_step", 0)
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": rows / seconds,
            "train_steps_per_second": len(losses) / seconds,
            "train_loss": loss,
            "epoch": self.state.epoch,
        }
        self.state.log_history.append(metrics | {"step": self.state.global_step})
        return TrainOutput(self.state.global_step, loss, metrics)

    def evaluate(self, eval_dataset: Any = None) -> dict[str, float]:
        """Scores the model as it is now. Other processes than the first get no figures."""
        if (rows := self.eval_dataset if eval_dataset is None else eval_dataset) is None:
            raise ValueError("eval_dataset is missing.")
        if not self.is_world_process_zero():
            return {}
        self._make_job(held_out=rows)
        self._add_weights()
        lines: list[str] = []
        self._run("eval", "--json", on_line=lines.append)
        metrics = {f"eval_{name}": value for name, value in json.loads("".join(lines)).items()}
        self.state.log_history.append(metrics | {"step": self.state.global_step})
        return metrics

    @property
    def model(self) -> Any:
        """The model for transformers. One that was given by name is loaded at first use."""
        return self._model.get(self.job)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Writes the adapter as PEFT does, with the tokenizer and a model card."""
        if self.is_world_process_zero():
            self._model.save(Path(output_dir or self._folder))

    def log_metrics(self, split: str, metrics: Mapping[str, float]) -> None:
        if self.is_world_process_zero():
            print(f"{split}:", json.dumps(settings.plain(metrics), indent=2))

    def save_metrics(self, split: str, metrics: Mapping[str, float]) -> None:
        self._save_json(f"{split}_results.json", metrics)

    def save_state(self) -> None:
        self._save_json("trainer_state.json", asdict(self.state))

    def _save_json(self, name: str, content: Any) -> None:
        if self.is_world_process_zero():
            (self._folder / name).write_text(json.dumps(settings.plain(content), indent=2))

    def add_callback(self, callback: Any) -> None:
        raise _refuse("callbacks")

    def push_to_hub(self, *arguments: Any, **options: Any) -> None:
        raise ValueError(
            'Cohort uploads nothing. Call save_model("adapter") with a new folder, and give only'
            " that one to `hf upload`. Keep output_dir to yourself: its logs can hold your rows."
        )

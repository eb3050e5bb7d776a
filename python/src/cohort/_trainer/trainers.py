"""GRPOTrainer and SFTTrainer, with the arguments of TRL's."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cohort._trainer import row_files, script_code, sft_targets
from cohort._trainer.base import Trainer
from cohort._trainer.configs import GRPOConfig, SFTConfig
from cohort._trainer.row_shapes import ShapedFactory, ShapedReward
from cohort._trainer.settings import Settings, assign

Function = Callable[..., Any]


def _reward_name(function: Any, taken: set[str]) -> str:
    function = getattr(function, "func", function)  # Of a functools.partial.
    name = re.sub(
        r"[^\w.-]", "", getattr(function, "__name__", type(function).__name__), flags=re.A
    )
    name = name or "reward"
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _template_file(path: str) -> str:
    if not os.path.isfile(path):
        raise ValueError(
            f"chat_template_path is {path!r}, which is no file. From a tokenizer, TRL would also"
            " take new tokens and the eos_token, which Cohort cannot. Write that tokenizer's"
            " chat_template to a .jinja file, and give the file."
        )
    return os.path.abspath(path)


class GRPOTrainer(Trainer):
    config_type = GRPOConfig
    _lora_rate = 2e-5

    def __init__(
        self,
        model: Any,
        reward_funcs: Function | Settings | Sequence[Function | Settings] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Function] | None = None,
        environment_factory: Function | None = None,
        **others: Any,
    ) -> None:
        is_list = isinstance(reward_funcs, list | tuple)
        listed: Any = reward_funcs if is_list else filter(None, [reward_funcs])
        self.reward_funcs: list[Any] = list(listed)
        self.tools = list(tools or [])
        self.environment_factory = environment_factory
        others |= {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        others |= {"processing_class": processing_class, "peft_config": peft_config}
        super().__init__(model, args, others | {"quantization_config": quantization_config})

    def _translate(self, job: Settings) -> None:
        if "num_generations_eval" in job:
            samples = job.pop("num_generations_eval")
            assign(job["eval"], "num_generations", samples, "num_generations_eval")
        job["eval"].setdefault("num_generations", job["num_generations"])
        if job.get("train_sampling_strategy") in ("random", "sequential"):
            is_random = job.pop("train_sampling_strategy") == "random"
            job["shuffle_dataset"] = is_random and job.get("shuffle_dataset", True)
        if "rewards" in job:
            raise ValueError("args has rewards. Give them as reward_funcs.")
        weights = job.pop("reward_weights", None)
        if weights is not None and len(weights) != len(self.reward_funcs):
            raise ValueError("reward_weights must have one weight for each of reward_funcs.")
        if isinstance(self.environment_factory, Mapping):
            raise ValueError("environment_factory must be one class. Choose by the row in reset.")
        names: set[str] = set()
        # Its reward has this name in the logs.
        factory = self.environment_factory
        environment = None if factory is None else _reward_name(factory, names)
        file = self._write_code(environment)
        job["rewards"] = []
        for index, reward in enumerate(self.reward_funcs):
            if not isinstance(reward, Mapping):
                reward = {"python": f"{file}:reward_{index}", "name": _reward_name(reward, names)}
                reward |= {"send_images": True} if row_files.has_images(self.train_dataset) else {}
            job["rewards"].append(dict(reward))
            if weights:
                assign(job["rewards"][-1], "weight", weights[index], "reward_weights")
        if self.tools:
            tools = [f"{file}:tool_{index}" for index in range(len(self.tools))]
            assign(job, "tools", tools, "the trainer's argument")
        if environment:
            source = f"{file}:{environment}"
            assign(job.setdefault("environment", {}), "python", source, "environment_factory")

    def _write_code(self, environment: str | None) -> Path | None:
        """The file has the environment under that name, and the tools and rewards by number."""
        features = getattr(self.train_dataset, "features", None)
        objects = {f"tool_{index}": tool for index, tool in enumerate(self.tools)}
        wrappers: dict[str, Function] = {}
        if environment and self.environment_factory is not None:
            objects[environment] = self.environment_factory
            wrappers[environment] = ShapedFactory(self.environment_factory, features or {})
        for index, reward in enumerate(self.reward_funcs):
            if isinstance(reward, str) or hasattr(reward, "state_dict"):
                raise ValueError("a reward model cannot be given as such. Call it in a function.")
            if not isinstance(reward, Mapping):
                objects[f"reward_{index}"] = reward
                wrappers |= {f"reward_{index}": ShapedReward(reward, features)} if features else {}
        return script_code.write(self._inputs, objects, wrappers) if objects else None


class SFTTrainer(Trainer):
    config_type = SFTConfig
    _lora_rate = 1e-4

    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        **others: Any,
    ) -> None:
        self._format = formatting_func
        self._texts: sft_targets.Texts | None = None
        # Unsloth's trainer still takes these, which TRL has moved to its config.
        moved = {"dataset_text_field", "max_seq_length", "packing", "dataset_num_proc"}
        if isinstance(args, SFTConfig | None) and (given := moved.intersection(others)):
            args = SFTConfig(**vars(args or SFTConfig()) | {k: others.pop(k) for k in given})
        others |= {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        others |= {"processing_class": processing_class, "peft_config": peft_config}
        others |= {"quantization_config": quantization_config, "data_collator": data_collator}
        super().__init__(model, args, others)

    def _as_rows(self, dataset: Any) -> Any:
        if self._texts is None or isinstance(dataset, Mapping | str | os.PathLike):
            return dataset
        return self._texts.of(dataset)

    def _earlier_settings(self) -> Settings:
        earlier = super()._earlier_settings()
        asks = (
            getattr(self.args, "completion_only_loss", None) and not self.args.assistant_only_loss
        )
        if asks and not sft_targets.has_pair(sft_targets.first_row(self.train_dataset)):
            earlier["assistant_only_loss"] = False
        return earlier

    def _translate(self, job: Settings) -> None:
        assign(job, "method", "sft", "SFTTrainer")
        # SFTConfig's own shuffle_dataset only adds to the shuffling of each epoch.
        if job.setdefault("train_sampling_strategy", "random") in ("random", "sequential"):
            is_random = job.pop("train_sampling_strategy") == "random"
            job["shuffle_dataset"] = is_random or job.get("shuffle_dataset", False)
        if job.get("loss_type") in ("nll", "chunked_nll"):
            del job["loss_type"]
        if "loss_type" in job:
            raise ValueError("loss_type must be nll: the loss is the negative log-likelihood.")
        limits = [job.pop(k, 0) for k in ("max_seq_length", "max_length", "max_prompt_length")]
        if any(limits):
            job["max_prompt_length"] = min(filter(None, limits))
        if "chat_template_path" in job:
            path = _template_file(job.pop("chat_template_path"))
            assign(job, "chat_template", path, "chat_template_path")
        if job.get("dataset_kwargs") in ({}, {"skip_prepare_dataset": True}):
            del job["dataset_kwargs"]

        if isinstance(self.train_dataset, str | os.PathLike):
            raise ValueError("train_dataset is a name. Load it with datasets.load_dataset.")
        rows = [] if isinstance(self.train_dataset, Mapping) else self.train_dataset
        first = sft_targets.first_row(rows)
        texts = sft_targets.Texts(self._format, job.pop("dataset_text_field"), self._is_unsloths)
        named = {"prompt_column", "prompt_template", "completion_column"} & job["dataset"].keys()
        if named and (self._format or texts.field != "text"):
            raise ValueError(
                f"dataset.{min(named)} cannot go with a formatting_func or a dataset_text_field."
            )
        self._texts = None if named else texts
        sft_targets.translate_masks(job, first, not named and texts.reader(first) is not None)

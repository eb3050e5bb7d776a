"""GRPOTrainer and SFTTrainer, with the arguments of TRL's."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cohort._trainer.base import Trainer
from cohort._trainer.configs import GRPOConfig, SFTConfig
from cohort._trainer.row_shapes import ShapedFactory, ShapedReward
from cohort._trainer.settings import Settings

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


def _has_images(rows: Any) -> bool:
    columns = rows[0] if isinstance(rows, list) and rows else getattr(rows, "features", None)
    return not {"image", "images"}.isdisjoint(columns or ())


class GRPOTrainer(Trainer):
    config_type = GRPOConfig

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
        job["eval"]["num_generations"] = job.pop("num_generations_eval", job["num_generations"])
        weights = job.pop("reward_weights", None)
        if weights is not None and len(weights) != len(self.reward_funcs):
            raise ValueError("reward_weights must have one weight for each of reward_funcs.")
        features = getattr(self.train_dataset, "features", None)
        objects = {f"tool_{index}": tool for index, tool in enumerate(self.tools)}
        if isinstance(self.environment_factory, Mapping):
            raise ValueError("environment_factory must be one class. Choose by the row in reset.")
        names: set[str] = set()
        if self.environment_factory is not None:
            # Its reward has this name in the logs.
            environment = _reward_name(self.environment_factory, names)
            objects[environment] = ShapedFactory(self.environment_factory, features or {})
        for index, reward in enumerate(self.reward_funcs):
            if isinstance(reward, str) or hasattr(reward, "state_dict"):
                raise ValueError("a reward model cannot be given as such. Call it in a function.")
            if not isinstance(reward, Mapping):
                objects[f"reward_{index}"] = ShapedReward(reward, features) if features else reward
        file = self._inputs.code(objects) if objects else None
        has_images = _has_images(self.train_dataset)
        job["rewards"] = []
        for index, reward in enumerate(self.reward_funcs):
            if not isinstance(reward, Mapping):
                reward = {"python": f"{file}:reward_{index}", "name": _reward_name(reward, names)}
                reward |= {"send_images": True} if has_images else {}
            job["rewards"].append({**reward, **({"weight": weights[index]} if weights else {})})
        if self.tools:
            job["tools"] = [f"{file}:tool_{index}" for index in range(len(self.tools))]
        if self.environment_factory is not None:
            job["environment"] = job.get("environment", {}) | {"python": f"{file}:{environment}"}


class SFTTrainer(Trainer):
    config_type = SFTConfig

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
        self._text_of: Callable[[Any], str] | None = None
        # Unsloth's trainer still takes these, which TRL has moved to its config.
        moved = {"dataset_text_field", "max_seq_length", "packing", "dataset_num_proc"}
        if isinstance(args, SFTConfig | None) and (given := moved.intersection(others)):
            args = SFTConfig(**vars(args or SFTConfig()) | {k: others.pop(k) for k in given})
        others |= {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        others |= {"processing_class": processing_class, "peft_config": peft_config}
        others |= {"quantization_config": quantization_config, "data_collator": data_collator}
        super().__init__(model, args, others)

    def _as_rows(self, dataset: Any) -> Any:
        if self._text_of is None or isinstance(dataset, Mapping):
            return dataset
        texts = ({"text": self._text_of(row)} for row in dataset)
        return list(texts) if hasattr(dataset, "__len__") else texts

    def _translate(self, job: Settings) -> None:
        job["method"] = "sft"
        # SFTConfig's own shuffle_dataset only adds to the shuffling of each epoch.
        job["shuffle_dataset"] = getattr(self.args, "train_sampling_strategy", "") != "sequential"
        if job.get("loss_type") in ("nll", "chunked_nll"):
            del job["loss_type"]
        if "loss_type" in job:
            raise ValueError("loss_type must be nll: the loss is the negative log-likelihood.")
        for name in ("max_seq_length", "max_length"):
            if name in job:
                job["max_prompt_length"] = job.pop(name)
        if "chat_template_path" in job:
            job["chat_template"] = os.path.abspath(job.pop("chat_template_path"))
        if job.get("dataset_kwargs") in ({}, {"skip_prepare_dataset": True}):
            del job["dataset_kwargs"]

        field, completion_only = (
            job.pop("dataset_text_field"),
            job.pop("completion_only_loss", None),
        )
        if isinstance(self.train_dataset, str | os.PathLike):
            raise ValueError("train_dataset is a name. Load it with datasets.load_dataset.")
        if isinstance(self.train_dataset, Mapping):
            return
        if iter(self.train_dataset) is self.train_dataset:
            raise ValueError("train_dataset can be read only once. Give a list or a Dataset.")
        first: Any = next(iter(self.train_dataset), {})
        if self._format and first and not isinstance(self._format(first), str):
            raise ValueError("formatting_func must take one row and return one string, as in TRL.")
        columns = set(first)
        is_pair = {"prompt", "completion"} <= columns
        self._text_of = self._format
        if self._format is None and is_pair:
            job["assistant_only_loss"] |= completion_only is not False
        elif self._format is None and "messages" not in columns and field in columns:
            self._text_of = lambda row: row[field]

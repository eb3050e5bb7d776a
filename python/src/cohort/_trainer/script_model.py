"""The model that a script gave to a trainer, with what has been trained into it since."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from cohort._trainer import models, origin, settings
from cohort._trainer.inputs import Inputs
from cohort._trainer.output import Trained
from cohort._trainer.settings import Settings
from cohort._trainer.unsloth import NamedModel


class ScriptModel:
    """As in TRL, each run goes on from the weights that the one before has left."""

    def __init__(self, model: Any, peft_config: Any, job: Settings) -> None:
        if isinstance(model, str | os.PathLike):
            model = NamedModel({"model": models.name_model(model)})
        self._named = model if isinstance(model, NamedModel) else None
        self.loaded: Any = None if self._named else model
        self.trained: Trained | None = None  # By this trainer.
        self._wrapped_to_show = False
        self.overruled_targets = self._named.overruled_targets if self._named else None
        self._lora = None if peft_config is None else settings.translate_lora(peft_config)
        if self._named:
            has_adapter = "lora" in self._named.job or self._named.trained is not None
        else:
            has_adapter = models.has_adapter(model)
            models.check_adapter(model)
        if self._lora is not None and (has_adapter or "lora" in job):
            raise ValueError("the model already has an adapter. To train that, remove peft_config.")
        if has_adapter and "lora" in job:
            raise ValueError("the model already has an adapter. To train that, remove args.lora.")
        # TRL would train them all.
        self.stands_for_all_weights = self._lora is None and not has_adapter and "lora" not in job

    def _latest(self) -> Trained | None:
        """Unsloth's model may have been trained by other trainers too."""
        return self._named.trained if self._named else self.trained

    def _holds_adapter(self) -> bool:
        """One that was added only because the script looked must not change what is trained."""
        if self._wrapped_to_show and not models.has_effect(self.loaded):
            return False
        return models.has_adapter(self.loaded)

    def outline(self, job: Settings, processor: Any, inputs: Inputs) -> None:
        """Adds the job's settings for the model as it was given, without copying any weights."""
        given: Settings = (
            dict(self._named.job) if self._named else {"model": self.loaded.name_or_path or "?"}
        )
        # Unsloth draws a new adapter by that, and all else by the seed. A job has one seed.
        if (state := given.pop("random_state", job["seed"])) != job["seed"]:
            job["seed"] += state << 32
        if self._named and processor is not None:
            given |= models.processor_changes(processor, job | given, inputs)
        if self._lora is not None:
            given["lora"] = self._lora
        for name, value in settings.plain(given).items():
            settings.assign(job, name, value, "the model, peft_config or processing_class")

    def weights(self, processor: Any, inputs: Inputs, resumed: Path | None) -> Settings:
        """What takes the place of the outline's settings when a job runs."""
        latest = self._latest()
        if latest is not None and latest.run == resumed:
            return latest.start
        found: Settings = {}
        if not self._named:
            found["model"] = models.save_base(self.loaded, processor, inputs)
        if self._holds_adapter() and latest is self.trained:
            found["lora"] = models.save_adapter(self.loaded, inputs)
        elif self._named and latest is not None:
            copy = inputs.keep_weights(
                "adapter", lambda to: shutil.copytree(latest.folder, to, dirs_exist_ok=True)
            )
            found["lora"] = latest.start.get("lora", {}) | {"init_from": str(copy)}
        return found

    def take_result(self, run: Path, job: Settings) -> None:
        start: Settings = {name: job[name] for name in ("model", "lora") if name in job}
        self.trained = Trained(run, start)
        if self._named:
            self._named.trained = self.trained
        if self._wrapped_to_show and not self._holds_adapter():
            self.loaded = self.loaded.unload()
        elif self._named and not models.has_adapter(self.loaded):
            self.loaded = None  # The script may have merged an earlier adapter into it.
        self._wrapped_to_show = False
        if self.loaded is not None:
            self.loaded = models.with_adapter(self.loaded, self.trained.folder)

    def get(self, job: Settings) -> Any:
        if self.loaded is None and self._named:
            if (latest := self.trained or self._latest()) is None:
                self.loaded = models.load_base(job | self._named.job)
            else:
                record = json.loads((latest.folder / "cohort.json").read_text())
                self.loaded = models.with_adapter(models.load_base(record), latest.folder)
        if self._lora is not None and not (self.trained or models.has_adapter(self.loaded)):
            self.loaded = models.with_new_adapter(self.loaded, self._lora)
            self._wrapped_to_show = True
        return self.loaded

    def save(self, destination: Path) -> None:
        if self.trained is None:
            raise ValueError("this trainer has not trained yet. Call train() first.")
        copy = Path(self.trained.start["model"])
        name = None if self._named else origin.name_if_unchanged(self.loaded, copy)

        def amend(folder: Path) -> None:
            if models.has_adapter(self.loaded):  # The script may have changed it since.
                models.write_adapter_weights(self.loaded, folder)
            if name is not None:
                origin.name_base(folder, name)

        self.trained.export(destination, merge=False, amend=amend)

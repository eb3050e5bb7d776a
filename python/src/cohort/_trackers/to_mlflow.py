"""Sends to MLflow, whose own MLFLOW_ variables apply."""

import json
import os
import re
from typing import Any
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from cohort._trackers.base import COLUMNS, Run

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_PARAMETER = 500
_LONGEST_NAME = 200


class Sender:
    place = 0

    def __init__(self, run: Run) -> None:
        # The library would go on trying for minutes. The caller tries again itself.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # It may hold a password.
        os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"  # A failure would go unseen.
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        self._client = MlflowClient(uri or f"sqlite:///{quote(str(run.folder))}/mlflow.db")
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "cohort")
        if known := self._client.get_experiment_by_name(name):
            experiment = known.experiment_id
        else:
            artifacts = None if uri else (run.folder / "mlflow").as_uri()
            experiment = self._client.create_experiment(name, artifacts)
        found = self._client.search_runs([experiment], f"tags.cohort_run = '{run.id}'")
        tags = {"cohort_run": run.id}
        ours = found[0] if found else self._client.create_run(experiment, tags=tags)
        self._id = ours.info.run_id
        self.received = None if ours.data.metrics else 0
        self._client.update_run(self._id, status="RUNNING", name=run.name)
        self._log_settings(run.settings, ours.data.params, ours.data.tags)
        self._metrics: list[Metric] = []
        self._names: dict[str, str] = {}

    def _log_settings(
        self, settings: dict[str, Any], held: dict[str, str], tags: dict[str, str]
    ) -> None:
        """A parameter cannot change, so a resumed job's new value is a tag."""
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in settings.items()}
        texts = {name: text[:_LONGEST_PARAMETER] for name, text in texts.items()}
        self._client.log_batch(
            self._id,
            params=[Param(name, text) for name, text in texts.items() if name not in held],
            tags=[
                RunTag(f"resumed.{name}", text)
                for name, text in texts.items()
                if held.get(name, text) != text or f"resumed.{name}" in tags
            ],
        )

    def _allowed(self, name: str) -> str:
        """MLflow refuses a whole batch for one name that is not a plain relative path."""
        if name not in self._names:
            parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:_LONGEST_NAME].split("/")
            allowed = "/".join(part if part.strip(".") else "_" for part in parts)
            while allowed in self._names.values():
                allowed += "_"
            self._names[name] = allowed
        return self._names[name]

    def rewind(self, step: int) -> None:
        """MLflow keeps both values of a step that comes again."""

    def log(self, step: int, values: dict[str, float], held_out: bool, when: float) -> None:
        for name, value in values.items():
            allowed = self._allowed(name)
            self._metrics.append(
                Metric(f"eval_{allowed}" if held_out else allowed, value, int(when * 1000), step)
            )

    def log_completions(self, step: int, rows: list[list[Any]]) -> None:
        table = {"columns": COLUMNS, "data": rows}
        self._client.log_dict(self._id, table, f"completions/step-{step}.json")

    def flush(self) -> bool:
        self._client.log_batch(self._id, self._metrics)
        self._metrics = []
        return True

    def finish(self, how: str) -> None:
        self._client.set_terminated(self._id, _STATUS[how])

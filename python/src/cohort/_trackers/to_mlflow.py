"""Sends to MLflow, whose own MLFLOW_ variables apply."""

import json
import os
import re
import time
from typing import Any
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from cohort._trackers.base import COLUMNS, Run

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_PARAMETER = 500


class Sender:
    def __init__(self, run: Run) -> None:
        # The library would go on trying for minutes. The caller tries again itself.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        self._client = MlflowClient(uri or f"sqlite:///{quote(str(run.folder))}/mlflow.db")
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "cohort")
        if known := self._client.get_experiment_by_name(name):
            experiment = known.experiment_id
        else:
            artifacts = None if uri else (run.folder / "mlflow").as_uri()
            experiment = self._client.create_experiment(name, artifacts)
        self._id = self._find_run(experiment, run)
        self._metrics: list[Metric] = []

    def _find_run(self, experiment: str, run: Run) -> str:
        for found in self._client.search_runs([experiment], f"tags.cohort_run = '{run.id}'"):
            self._client.update_run(found.info.run_id, status="RUNNING")
            return str(found.info.run_id)
        made = self._client.create_run(experiment, tags={"cohort_run": run.id}, run_name=run.name)
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in run.settings.items()}
        parameters = [Param(name, text[:_LONGEST_PARAMETER]) for name, text in texts.items()]
        self._client.log_batch(made.info.run_id, params=parameters)
        return str(made.info.run_id)

    def rewind(self, step: int) -> None:
        """MLflow keeps both values of a step that comes again."""

    def log(self, step: int, values: dict[str, float], held_out: bool) -> None:
        now = int(time.time() * 1000)
        for name, value in values.items():
            allowed = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
            self._metrics.append(
                Metric(f"eval_{allowed}" if held_out else allowed, value, now, step)
            )

    def log_completions(self, step: int, rows: list[list[Any]]) -> None:
        table = {"columns": COLUMNS, "data": rows}
        self._client.log_dict(self._id, table, f"completions/step-{step}.json")

    def flush(self) -> None:
        self._client.log_batch(self._id, self._metrics)
        self._metrics = []

    def finish(self, how: str) -> None:
        self._client.set_terminated(self._id, _STATUS[how])

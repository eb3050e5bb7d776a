"""report_to, read back with each tracker's own library."""

import json
import os
import shutil
import socket
import time
import venv

import pytest
from support.mock_wandb import MockWandb
from support.programs import run_program
from support.reward_servers import closed_port, wait_until
from support.training import ONE_PROCESS, start_training, train, write_job

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
OFFLINE |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
NAMES = ["loss", "reward", "grad_norm", "completions/mean_length", "rewards/random/mean"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    """Two steps, and two more after resuming."""
    folder = tmp_path_factory.mktemp("tracked")
    settings = {"report_to": ["tensorboard", "WandB", "mlflow"], "run_name": "sums"}
    settings["eval"] = {"path": "rows.jsonl", "every_steps": 2, "max_rows": 2}
    homes = {f"WANDB_{kind}_DIR": str(folder / "home") for kind in ("CACHE", "DATA", "CONFIG")}
    for steps in (2, 4):
        job = write_job(folder, tiny(), max_steps=steps, **settings)
        result = train(job, *ONE_PROCESS, env=OFFLINE | homes | {"WANDB_INIT_TIMEOUT": "200"})
        assert "failed" not in result.log
        assert "may lack" not in result.log
    return result


def assert_has_every_value(run, series, training="train/", held_out="eval/"):
    """`series(name)` gives a tracker's (step, value) pairs."""
    for lines, prefix, names in (
        (run.metrics, training, NAMES),
        (run.evaluations, held_out, ["reward"]),
    ):
        for name in names:
            expected = [(line["step"], pytest.approx(line[name], abs=1e-6)) for line in lines]
            assert series(prefix + name) == expected, name
    assert len(run.metrics) == 4


def times_of_steps(run):
    lines = filter(None, (run.folder / "trackers/events.jsonl").read_text().split("\n"))
    times = [event["time"] for event in map(json.loads, lines) if "step" in event]
    return pytest.approx(times, abs=1e-3, rel=0)


def assert_shows_completions(run, step, table):
    shown = {row[table["columns"].index("completion")] for row in table["data"]}
    assert shown
    assert shown <= {line["text"] for line in run.completions(step)}


def test_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(run.folder / "trackers/tensorboard")).Reload()
    assert_has_every_value(run, lambda name: [(e.step, e.value) for e in reader.Scalars(name)])
    assert [event.wall_time for event in reader.Scalars("train/loss")] == times_of_steps(run)
    assert b"<td>advantage</td>" in reader.Tensors("completions")[0].tensor_proto.string_val[0]


def test_wandb(run):
    def read(*arguments):
        return json.loads(run_program("wandb", "leet", *arguments, env=os.environ | OFFLINE))

    parts = read("runs", run.folder / "trackers/wandb")["runs"][::-1]
    assert [name for _, name in {(part["run_id"], part["name"]) for part in parts}] == ["sums"]
    rows = [row for part in parts for row in read("history", "--keys=*", part["file"])["rows"]]
    assert_has_every_value(
        run, lambda name: [(row["train/global_step"], row[name]) for row in rows if name in row]
    )
    assert [row["_timestamp"] for row in rows if "train/loss" in row] == times_of_steps(run)
    tables = sorted(run.folder.glob("trackers/wandb/offline-run-*/files/media/table/*.json"))
    assert len(tables) == 4
    assert_shows_completions(run, 1, json.loads(tables[0].read_text()))


def read_mlflow(database, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{database}")
    (found,) = client.search_runs([client.get_experiment_by_name("cohort").experiment_id])
    return found, lambda name, field="value": sorted(
        (point.step, getattr(point, field))
        for point in client.get_metric_history(found.info.run_id, name)
    )


def test_mlflow(run, monkeypatch):
    found, series = read_mlflow(run.folder / "trackers/mlflow.db", monkeypatch)
    assert (found.info.run_name, found.info.status) == ("sums", "FINISHED")
    assert found.data.params["num_generations"] == "4"
    assert (found.data.params["max_steps"], found.data.tags["resumed.max_steps"]) == ("2", "4")
    assert_has_every_value(run, series, "", "eval_")
    (table,) = run.folder.glob("trackers/mlflow/**/step-1.json")
    assert_shows_completions(run, 1, json.loads(table.read_text()))


def test_a_tracker_that_was_down_gets_its_steps_later(tmp_path, tiny, monkeypatch):
    job = write_job(tmp_path, tiny(), report_to="mlflow")
    began = time.time()
    with closed_port() as address:
        uri = f"http://bob:swordfish@{address}"
        run = train(job, *ONE_PROCESS, env=OFFLINE | {"MLFLOW_TRACKING_URI": uri})
    assert "mlflow failed" in run.log
    assert "swordfish" not in run.log
    assert "mlflow may lack some steps" in run.log
    ended = time.time()
    train(job, *ONE_PROCESS, env=OFFLINE)
    _, series = read_mlflow(run.folder / "trackers/mlflow.db", monkeypatch)
    assert all(began < stamp / 1000 < ended for _, stamp in series("reward", "timestamp"))
    assert series("reward") == [(line["step"], line["reward"]) for line in run.metrics]


@pytest.mark.parametrize("failure", [403, 503])
def test_wandb_gets_each_step_once_after_it_was_away_as_the_job_ended(tmp_path, tiny, failure):
    """After a 403 the library gives up, and ends as if all were sent. After a 503 it waits."""

    def steps():
        return [(row["train/global_step"], row["train/reward"]) for row in server.rows]

    def job(length):
        return write_job(
            tmp_path, tiny(), report_to="wandb", max_steps=length, log_completions=False
        )

    with MockWandb() as server:
        env = server.variables(tmp_path / "home")
        train(job(2), *ONE_PROCESS, env=env)
        server.failure = failure
        train(job(4), *ONE_PROCESS, env=env)
        assert (len(steps()), server.refused > 0) == (2, True)
        server.failure = None
        run = train(job(4), *ONE_PROCESS, env=env)
        assert steps() == [(line["step"], line["reward"]) for line in run.metrics]


def test_tensorboards_files_are_written_again_if_they_are_gone(tmp_path, tiny):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = write_job(tmp_path, tiny(), report_to="tensorboard")
    folder = train(job, *ONE_PROCESS).folder / "trackers/tensorboard"
    shutil.rmtree(folder)
    train(job, *ONE_PROCESS)
    events = EventAccumulator(str(folder)).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2]


def test_another_mlflow_store_gets_every_step_and_any_name(tmp_path, tiny, monkeypatch):
    (tmp_path / "odd.py").write_text(
        "def score(completions, log_metric, **_):\n"
        "    for value, name in enumerate(['per sec/', 'a/../b', 'acc (%)', 'acc [%]']):\n"
        "        log_metric(name, 100 + value)\n"
        "    return [0.0] * len(completions)\n"
    )
    for steps in (1, 2):
        settings = {"rewards": [{"python": "odd.py:score"}], "log_completions": False}
        job = write_job(tmp_path, tiny(), report_to="mlflow", max_steps=steps, **settings)
        train(
            job,
            *ONE_PROCESS,
            env=OFFLINE | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/{steps}.db"},
        )
    found, series = read_mlflow(tmp_path / "2.db", monkeypatch)
    assert series("reward") == [(1, 0), (2, 0)]
    assert set(found.data.metrics.values()) >= {100, 101, 102, 103}
    assert found.info.status == "FINISHED"


def test_steps_go_on_while_a_tracker_does_not_answer(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), report_to="mlflow", max_steps=100_000, log_completions=False)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = OFFLINE | {"MLFLOW_TRACKING_URI": uri, "MLFLOW_HTTP_REQUEST_TIMEOUT": "1000"}
        silent.settimeout(120)
        with start_training(job, *ONE_PROCESS, env=env), silent.accept()[0]:
            log = tmp_path / "out/metrics.jsonl"
            before = log.read_text().count("\n")
            wait_until(lambda: log.read_text().count("\n") > before + 50)


def test_an_unknown_or_missing_tracker_is_named(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), report_to="comet")
    assert "tensorboard" in train(job, code=2).log
    venv.create(tmp_path / "bare")
    job = write_job(tmp_path, tiny(), report_to="wandb")
    assert "pip install wandb" in train(job, "--python", tmp_path / "bare/bin/python", code=2).log

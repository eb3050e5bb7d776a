"""Mistakes show early, waits end when asked, and what happened can be seen."""

import json
import re
import signal
import time

import grpc
import psutil
import pytest
from cohort.v1.job_service_pb2 import Job
from PIL import Image
from support.job_service import cohort, finish, submit
from support.reward_servers import GrpcServer, is_running, python_environment, wait_until
from support.training import (
    ONE_PROCESS,
    QUESTIONS,
    Process,
    Run,
    Service,
    start_training,
    train,
    write_job,
    write_rows,
)

PYTHON = [{"python": "r.py:score"}]


def test_held_out_completions_are_written_and_the_report_shows_the_worst(tmp_path, tiny):
    write_rows(tmp_path / "test.jsonl", [{"prompt": f"Held out {n}"} for n in range(9)])
    job = write_job(tmp_path, tiny(), eval={"path": "test.jsonl", "num_generations": 1})
    run = train(job, *ONE_PROCESS)
    written = (run.folder / "eval_completions.jsonl").read_bytes().splitlines()
    last = [line for line in map(json.loads, written) if line["step"] == 2]
    assert sum(line["reward"] for line in last) / 9 == pytest.approx(run.evaluations[-1]["reward"])
    shown = re.findall(r"Held out (\d)", (run.folder / "report.html").read_text())
    assert list(map(int, shown)) == [
        line["row"] for line in sorted(last, key=lambda s: s["reward"])[:5]
    ]
    file = tmp_path / "seen.jsonl"
    cohort("eval", job, "--device=cpu", "--adapter", run.folder, "--completions", file)
    assert list(map(json.loads, file.read_bytes().splitlines())) == last
    scored = cohort("score", job, file, "--eval", "--json").stdout.splitlines()
    assert [json.loads(line)["reward"] for line in scored] == [line["reward"] for line in last]


def test_a_split_of_one_file_is_refused_and_shared_rows_are_counted(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), eval={"split": "test"})
    assert "training rows" in cohort("check", job, code=2).stderr
    assert "training rows" in train(job, *ONE_PROCESS, code=2).log
    write_rows(tmp_path / "test.jsonl", [*QUESTIONS[:3], {"prompt": "New"}])
    job = write_job(tmp_path, tiny(), eval={"path": "test.jsonl"}, max_steps=1)
    for output in (cohort("check", job).stderr, train(job, *ONE_PROCESS).log):
        assert "3 of 4 held-out rows are also training rows" in output


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("def other(completions): ...", "no function score"),
        ("def score(completions, level): ...", "needs level"),
        ("def score(solution_str, ground_truth): ...", "needs ground_truth"),
    ],
)
def test_a_python_reward_that_cannot_work_is_found_before_weights_load(tmp_path, tiny, code, named):
    (tmp_path / "r.py").write_text(code)
    job = write_job(tmp_path, tiny(), [{"prompt": "Hi"}], rewards=PYTHON)
    checked = cohort("check", job, code=2, **python_environment())
    assert named in checked.stdout + checked.stderr
    log = train(job, *ONE_PROCESS, code=2).log
    assert named in log
    assert "loading" not in log


def test_a_reward_gets_the_image_and_the_prompts_column_by_name(tmp_path, tiny):
    (tmp_path / "r.py").write_text(
        "def score(completions, image, question):\n"
        "    return [i.width + len(q) for i, q in zip(image, question)]\n"
    )
    Image.new("RGB", (100, 80)).save(tmp_path / "a.png")
    dataset = {"path": "rows.jsonl", "prompt_column": "question"}
    rows = [{"question": "What?", "image": "a.png"}]
    job = write_job(tmp_path, tiny("qwen3_vl"), rows, dataset=dataset, rewards=PYTHON, max_steps=1)
    assert train(job, *ONE_PROCESS).metrics[0]["reward"] == 105


def test_reading_ahead_is_bounded_in_bytes_and_stops_when_asked(tmp_path, tiny):
    rows = [{"prompt": "Hi", "ballast": "x" * 250_000}]
    settings = {"prompts_per_step": 16, "max_staleness": 1000, "max_steps": 9999}
    with start_training(write_job(tmp_path, tiny(), rows, **settings), *ONE_PROCESS) as process:
        process.wait_for("step +1/")
        # All that max_staleness allows would take 4 GB.
        assert psutil.Process(process.pid).memory_info().rss < 2e9
        process.popen.send_signal(signal.SIGINT)
        assert "stopped" in process.wait(1)


def test_a_slow_reward_server_has_the_jobs_time_to_answer_at_the_start(tmp_path, tiny):
    class Slow(GrpcServer):
        def _scores(self, request, texts):
            time.sleep(0 if texts else 10.5)
            return [1] * len(texts)

    with Slow(None) as server:
        rewards = [{"grpc": server.address, "timeout_seconds": 300, "max_retries": 0}]
        run = train(write_job(tmp_path, tiny(), rewards=rewards, max_steps=1), *ONE_PROCESS)
    assert run.metrics[0]["reward"] == 1


def test_what_a_reward_has_started_ends_when_train_is_killed(tmp_path, tiny):
    (tmp_path / "r.py").write_text(f"""import subprocess

def score(completions, **_):
    children = [subprocess.Popen(["sleep", "60"], start_new_session=new) for new in (False, True)]
    with open("{tmp_path}/pids", "a") as file:
        print(*(child.pid for child in children), file=file)
    children[0].wait()
""")
    with start_training(write_job(tmp_path, tiny(), rewards=PYTHON), *ONE_PROCESS):
        wait_until(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text())
    wait_until(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())), 20)


def test_a_bad_row_far_ahead_fails_the_job_early_unless_it_is_never_read(tmp_path, tiny):
    rows = [QUESTIONS[n % 12] for n in range(3400)]
    rows[3331] = {"prompt": "long " * 99}
    job = write_job(tmp_path, tiny(), rows, shuffle_dataset=False, max_prompt_length=60)
    train(job, *ONE_PROCESS)
    assert "row 3331" in train(job, *ONE_PROCESS, "--set=max_steps=850", code=2).log
    assert len(Run(tmp_path / "out").metrics) < 400


def test_a_setting_that_says_what_cohort_does_anyway_is_accepted(tmp_path, tiny):
    lora = {"bias": "none", "task_type": "CAUSAL_LM", "modules_to_save": None}
    job = write_job(tmp_path, tiny(), lora=lora, fp16=False, load_in_8bit=False, report_to=[])
    cohort("check", job)
    for setting in ("fp16=true", "load_in_8bit=true", "lora.bias=all", "lora.task_type=SEQ_CLS"):
        assert setting.split("=")[0] in cohort("check", job, f"--set={setting}", code=2).stderr


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    with Service(tmp_path_factory.mktemp("service"), f"--model-dir={tiny()}") as running:
        yield running


def test_the_log_says_why_a_job_failed(service, tiny):
    job_id = submit(service, tiny(), max_prompt_length=2)
    finish(service, job_id, Job.FAILED)
    assert re.search(f"{job_id}: failed: .*max_prompt_length", service.learner.log())


def test_a_list_tells_the_jobs_of_a_sweep_apart(service, tiny):
    dataset = {"path": [str(service.folder / "sweep.jsonl")]}
    write_rows(service.folder / "sweep.jsonl", QUESTIONS)
    for settings in ({"learning_rate": 0.01}, {"learning_rate": 0.02}):
        finish(service, submit(service, tiny(), dataset=dataset, **settings))
    lines = service.client("jobs", "--limit=2").splitlines()
    assert [line.split()[-1] for line in lines[1:]] == ["learning_rate=0.02", "learning_rate=0.01"]
    finish(service, submit(service, tiny(), run_name="baseline"))
    assert service.client("jobs").splitlines()[1].endswith(" baseline")


def test_watching_a_paused_job_says_what_it_waits_for(service, tiny, tmp_path):
    job_id = submit(service, tiny(), max_steps=9999)
    service.api.PauseJob(id=job_id)
    finish(service, job_id, Job.PAUSED)
    with Process(tmp_path / "watch.log", "watch", job_id, "--server", service.address) as watch:
        watch.wait_for(f"waiting for `cohort resume {job_id}`", 20)


def test_a_workers_count_of_tokens_only_rises(service, tiny):
    def count():
        found = re.search(
            r"^cohort_worker_generated_tokens_total\S* (\S+)", service.metrics(), re.M
        )
        return float(found[1])

    counts = [count()]
    for _ in range(2):
        job_id = submit(service, tiny(), max_steps=6)
        while service.api.GetJob(id=job_id).state in (Job.QUEUED, Job.RUNNING):
            counts.append(count())
            time.sleep(0.01)  # The service limits a client's requests.
        expected = counts[0] + sum(
            line["completion_tokens"] for line in finish(service, job_id).metrics
        )
        wait_until(lambda expected=expected: count() >= expected, 20)
    assert counts == sorted(counts)


def test_the_usual_grpc_stubs_are_there(service):
    from cohort.v1 import job_service_pb2, job_service_pb2_grpc, reward_pb2, reward_pb2_grpc

    stub = job_service_pb2_grpc.JobServiceStub(service.api.channel)
    assert (
        stub.ListJobs(job_service_pb2.ListJobsRequest(), metadata=service.api.metadata())
        == service.api.ListJobs()
    )
    with GrpcServer(lambda texts: [3]) as server, grpc.insecure_channel(server.address) as channel:
        request = reward_pb2.ScoreRequest(completions=[{"text": "a"}])
        assert reward_pb2_grpc.RewardServiceStub(channel).Score(request).scores[0].value == 3

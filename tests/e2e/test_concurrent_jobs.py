"""Several jobs at once on one copy of the weights."""

import json
import re
import threading

import pytest
from cohort.v1.job_service_pb2 import Job
from support.answers import CONVERSATIONS
from support.episodes import ROWS
from support.job_service import finish, submit
from support.parity import assert_same_run
from support.reference import STEADY_ADAM, moment_error
from support.reward_servers import GrpcServer, lengths, wait_until
from support.training import ONE_PROCESS, Run, Service, start_training, train, write_job

FOUR = [
    {"lora": {"r": 2, "lora_alpha": 8}, "seed": 1},
    {"lora": {"r": 16, "target_modules": ["q_proj", "down_proj"]}, "temperature": 0.7, "top_k": 20},
    {"lora": {"r": 8, "lora_dropout": 0.1}, "beta": 0.05, "num_generations": 6, "top_p": 0.9},
    {"loss_type": "grpo", "num_iterations": 2, "max_completion_length": 40, "prompts_per_step": 3},
]
# A learner's flags, and the number of separate workers.
LAYOUTS = {"in turns": (["--local-worker"], 0), "apart": ([], 2)}
LONG = {"max_steps": 100_000, "log_completions": False}


def scored_by(server, **settings):
    return {
        "rewards": [{"grpc": server.address, "timeout_seconds": 300}],
        **STEADY_ADAM,
        **settings,
    }


def assert_as_alone(run, alone):
    assert_same_run(run, alone, 1e-5)
    assert moment_error(run, alone) < 1e-4


@pytest.fixture(scope="module")
def scorer():
    with GrpcServer(lengths) as server:
        yield server


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny, scorer):
    jobs = [
        write_job(tmp_path_factory.mktemp("alone"), tiny(), **scored_by(scorer, max_steps=4, **own))
        for own in FOUR
    ]
    return [train(job, *ONE_PROCESS) for job in jobs]


@pytest.fixture(scope="module", params=LAYOUTS)
def service(request, tmp_path_factory, tiny, caller, scorer):
    flags, workers = LAYOUTS[request.param]
    models = [f"--model-dir={folder}" for folder in (tiny(), tiny("gemma2"), caller())]
    allowed = [f"--allow-reward={scorer.address}", "--allow-python-rewards"]
    with Service(tmp_path_factory.mktemp("root"), *flags, *models, *allowed, workers=workers) as it:
        yield it
        assert all(process.popen.poll() is None for process in [it.learner, *it.workers])


@pytest.fixture
def gate(scorer):
    """The scorer answers nothing until this is set."""
    opened = threading.Event()
    scorer.requests.clear()
    scorer.answer = lambda texts: opened.wait(300) and lengths(texts)
    yield opened
    opened.set()


@pytest.fixture(autouse=True)
def leave_no_job_running(request):
    service = "service" in request.fixturenames and request.getfixturevalue("service")
    yield
    for job in service.api.ListJobs(states=["QUEUED", "RUNNING"]).jobs if service else []:
        service.api.CancelJob(id=job.id)


def cancel(service, *job_ids):
    for job_id in job_ids:
        service.api.CancelJob(id=job_id)
    for job_id in job_ids:
        finish(service, job_id, Job.CANCELLED)


def phases(service, job_id):
    return [update.event.phase for update in service.api.WatchJob(id=job_id)]


def test_four_different_jobs_at_once_each_end_as_they_do_alone(service, tiny, scorer, alone, gate):
    ids = [submit(service, tiny(), **scored_by(scorer, max_steps=4, **own)) for own in FOUR]
    # None can take a step before all have sampled for their first.
    groups = sum(own.get("prompts_per_step", 4) for own in FOUR)
    wait_until(lambda: len(scorer.requests) >= groups)
    assert len(re.findall(r"^cohort_job_running.* 1$", service.metrics(), re.M)) == 4
    gate.set()
    for job_id, expected in zip(ids, alone, strict=True):
        run = finish(service, job_id)
        assert_as_alone(run, expected)
        job = service.api.GetJob(id=job_id)
        assert job.attempts == 1
        assert job.usage.generated_tokens == sum(line["completion_tokens"] for line in run.metrics)
        assert 0 < job.usage.gpu_seconds < 3 * job.usage.run_seconds
    totals = service.api.GetUsage().users["admin"]
    jobs = service.api.ListJobs().jobs
    assert totals.trained_tokens == sum(job.usage.trained_tokens for job in jobs) > 0
    counted = re.search(r'cohort_user_trained_tokens_total{user="admin"} (\S+)', service.metrics())
    assert float(counted[1]) == totals.trained_tokens


def test_a_stuck_a_failing_and_a_cancelled_job_hold_no_other_up(service, tiny, scorer, gate):
    stuck = submit(service, tiny(), **scored_by(scorer))
    wait_until(lambda: scorer.requests)
    steady, cancelled = submit(service, tiny(), **LONG), submit(service, tiny(), **LONG)
    broken = submit(service, tiny(), learning_rate=1e20, max_steps=50)
    assert "learning_rate" in service.api.await_state(broken, Job.FAILED).error
    service.api.await_step(cancelled, 1)
    cancel(service, cancelled)
    service.api.await_step(steady, service.api.GetJob(id=steady).step + 3)
    assert service.api.GetJob(id=stuck).step == 0
    gate.set()
    finish(service, stuck)
    cancel(service, steady)
    assert service.api.GetJob(id=steady).attempts == 1


def test_a_small_job_goes_through_while_a_huge_step_is_sampled(service, tiny, scorer, alone, gate):
    gate.set()
    endless = {"benchmark": {"completion_lengths": [8000] * 16}, "max_completion_length": 8000}
    huge = submit(service, tiny(), prompts_per_step=1024, num_generations=16, **endless)
    full = re.compile(r"^cohort_worker_decoding_sequences.* \d\d+$", re.M)
    wait_until(lambda: full.search(service.metrics()))
    small = submit(service, tiny(), **scored_by(scorer, max_steps=4, **FOUR[0]))
    assert_as_alone(finish(service, small), alone[0])
    assert service.api.GetJob(id=huge).step == 0
    cancel(service, huge)


def test_small_jobs_go_through_while_a_huge_step_is_learned(service, tiny, scorer, alone, gate):
    gate.set()
    endless = {"num_iterations": 1000, "prompts_per_step": 64, "micro_batch_tokens": 1}
    huge = submit(service, tiny(), **endless)
    wait_until(lambda: re.search(r'^cohort_phase\S*"learning"\S* 1', service.metrics(), re.M))
    # Each of its samples is a micro-batch, so this one pauses too.
    small = submit(
        service, tiny(), **scored_by(scorer, max_steps=4, **FOUR[0]), micro_batch_tokens=1
    )
    assert_as_alone(finish(service, small), alone[0])
    assert service.api.GetJob(id=huge).step == 0
    cancel(service, huge)


def test_an_episode_that_waits_for_its_tool_holds_no_other_job_up(service, caller):
    (service.folder / "play.py").write_text(
        "import pathlib, time\n"
        "def look(x: int) -> str:\n"
        '    """Looks.\n\n    Args:\n        x: Where.\n    """\n'
        f"    pathlib.Path('{service.folder}/called').touch()\n"
        f"    while not pathlib.Path('{service.folder}/go').exists(): time.sleep(0.05)\n"
        "    return 'ok'\n"
    )
    episodes = {"tools": ["play.py:look"], "max_steps": 1, "max_completion_length": 300}
    waiting = submit(service, caller(), ROWS, **episodes)
    wait_until((service.folder / "called").exists)
    finish(service, submit(service, caller()))
    assert service.api.GetJob(id=waiting).step == 0
    (service.folder / "go").touch()
    (step,) = finish(service, waiting).metrics
    assert step["logprob_gap"] < 1e-4


def test_supervised_jobs_and_those_that_run_ahead_join_too(service, tiny):
    sampling = dict.fromkeys(["rewards", "num_generations", "max_staleness"])
    first = submit(service, tiny(), CONVERSATIONS, method="sft", **sampling, **LONG)
    service.api.await_step(first, 1)
    for job_id in [submit(service, tiny(), max_staleness=lag, max_steps=5) for lag in (0, 2)]:
        assert max(line["logprob_gap"] for line in finish(service, job_id).metrics) < 0.1
    cancel(service, first)


@pytest.mark.parametrize("other", [{"dtype": "bfloat16"}, {"max_decode_batch": 3}], ids=str)
def test_a_job_that_cannot_join_waits_and_then_runs(service, tiny, other):
    first = submit(service, tiny(), **LONG)
    service.api.await_step(first, 1)
    second = submit(service, tiny(), **other)
    next(u for u in service.api.WatchJob(id=second) if u.event.phase.startswith("waiting: "))
    service.api.await_step(first, service.api.GetJob(id=first).step + 2)
    assert service.api.GetJob(id=second).step == 0
    cancel(service, first)
    finish(service, second)


def test_a_higher_priority_on_another_model_pauses_the_others(service, tiny, scorer, alone, gate):
    calls = iter(range(10**6))
    # Each job gets through a step at least, and neither to its end.
    scorer.answer = lambda texts: (next(calls) < 12 or gate.wait(300)) and lengths(texts)
    ids = [submit(service, tiny(), **scored_by(scorer, max_steps=4, **own)) for own in FOUR[:2]]
    wait_until(lambda: len(scorer.requests) > 12)
    patient = submit(service, tiny("gemma2"))
    spec = json.loads(write_job(service.folder, tiny("gemma2"), output_dir=None).read_text())
    spec["dataset"]["path"] = ["rows.jsonl"]
    finish(service, service.api.SubmitJob(spec=spec, priority=1).id)
    assert service.api.GetJob(id=patient).state == Job.QUEUED
    gate.set()
    for job_id, expected in zip(ids, alone, strict=False):
        assert_as_alone(finish(service, job_id), expected)
        assert "making way for a job of higher priority" in phases(service, job_id)
    finish(service, patient)


def test_a_job_waits_for_the_one_whose_adapter_it_starts_from(service, tiny):
    ids = [submit(service, tiny(), output_dir="link-0", max_steps=6)]
    for link in (1, 2):
        start = {"init_from": f"link-{link - 1}/adapter"}
        ids.append(submit(service, tiny(), output_dir=f"link-{link}", lora=start))
    for job_id in ids:
        finish(service, job_id)


def test_train_runs_a_sweep_on_several_ranks_and_goes_on_with_it(tmp_path, tiny):
    held_out = {"path": "rows.jsonl", "max_rows": 4, "num_generations": 2}
    job = write_job(tmp_path, tiny(), max_steps=3, eval=held_out, **STEADY_ADAM)
    layout = ("--colocate", "--learners=2", "--workers=1")
    log = train(job, "--sweep=lora.r=2,8", "--sweep", "seed=0, 1", *layout).log
    table = [line.split() for line in log.splitlines() if re.match(r"job-\w+  +succeeded", line)]
    runs = [Run(tmp_path / "out" / row[-1]) for row in table]
    assert {row[-1] for row in table} == {f"lora.r={r},seed={s}" for r in (2, 8) for s in (0, 1)}
    best = [max(line["reward"] for line in run.evaluations) for run in runs]
    assert best == sorted(best, reverse=True)
    assert [row[4].split("@")[0] for row in table] == [f"{reward:.3f}" for reward in best]

    one = train(job, "--set=lora.r=8", "--set=seed=1", "--set=output_dir=one", *ONE_PROCESS)
    assert_as_alone(Run(tmp_path / "out/lora.r=8,seed=1"), Run(one.folder.parent / "one"))

    before = Run(tmp_path / "out/lora.r=2,seed=0").adapter_bytes
    wider = ("--sweep=lora.r=2", "--sweep=seed=0", "--sweep=learning_rate=1e-3,1e20", *ONE_PROCESS)
    with start_training(job, *wider) as process:
        assert "learning_rate=1e20: the " in process.wait(2).splitlines()[-1]
    assert Run(tmp_path / "out/lora.r=2,seed=0,learning_rate=1e-3").adapter_bytes
    assert "step 1/" not in train(job, "--sweep=lora.r=2", "--sweep=seed=0", *ONE_PROCESS).log
    assert Run(tmp_path / "out/lora.r=2,seed=0").adapter_bytes == before

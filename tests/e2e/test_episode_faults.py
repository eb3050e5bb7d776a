"""Tools that hang or crash, and workers and environment servers that are lost."""

import os
import signal
import subprocess
import sys

import pytest
from support.episodes import calling_model, write_episode_job
from support.paths import ROOT
from support.reward_servers import python_environment, wait_until
from support.training import ONE_PROCESS, Run, start_training, train

FRAGILE = """
    import ctypes
    import os
    import pathlib
    import time

    HERE = pathlib.Path(__file__).parent


    class Room:
        def reset(self, n, **row):
            self.n, self.seen = n, []

        def look(self, x: int) -> str:
            '''Looks.

            Args:
                x: Where.
            '''
            self.seen.append(x)
            if self.n == 1 and x == 2:
                FAULT
            return str(self.seen)

        def get_reward(self):
            return len(self.seen)


    def total(environments, **_):
        return [sum(room.seen) for room in environments]
"""


def job_with(folder, model, fault, **settings):
    environment = {"python": "play.py:Room", "timeout_seconds": 4, "processes": 2}
    return write_episode_job(
        folder,
        model,
        FRAGILE.replace("FAULT", fault),
        environment=environment,
        rewards=[{"python": "play.py:total"}],
        max_tool_calling_iterations=2,
        **settings,
    )


@pytest.fixture(scope="module")
def sound(tmp_path_factory, caller):
    return train(
        job_with(tmp_path_factory.mktemp("sound"), caller(), "pass"), *ONE_PROCESS
    ).completions()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("time.sleep(600)", "no result within 4 s"),
        ("ctypes.string_at(0)", "signal 11"),
        ("ctypes.PyDLL(None).sleep(600)", "no result within 4 s"),
    ],
    ids=["hangs", "crashes", "holds the interpreter"],
)
def test_a_tool_that_hangs_or_crashes_costs_only_its_episode(tmp_path, caller, sound, fault, cause):
    run = train(job_with(tmp_path, caller(), fault), *ONE_PROCESS)
    failed = 0
    for line, expected in zip(run.completions(), sound, strict=True):
        if line["row"] == 1 and any(
            m["role"] == "tool" and "2" in m["content"] for m in expected["messages"]
        ):
            assert (line["ended"], line["reward"]) == ("failure", None)
            assert line["advantage"] <= 0
            failed += 1
        else:
            assert (line["completion_ids"], line["reward"]) == (
                expected["completion_ids"],
                expected["reward"],
            )
    assert 0 < failed < 4
    assert cause in run.log
    assert f"in step 1, {failed} of 16 episodes failed" in run.log
    assert "the reward" not in run.log


@pytest.mark.parametrize("seconds", [600, 5], ids=["for good", "a little too long"])
def test_an_async_tool_that_blocks_the_loop_costs_only_its_episode(
    tmp_path, caller, sound, seconds
):
    job = job_with(tmp_path, caller(), f"time.sleep({seconds})")
    code = tmp_path / "play.py"
    code.write_text(code.read_text().replace("def look", "async def look"))
    failed = 0
    for line, expected in zip(train(job, *ONE_PROCESS).completions(), sound, strict=True):
        blocks = line["row"] == 1 and any(
            m["role"] == "tool" and "2" in m["content"] for m in expected["messages"]
        )
        assert line["reward"] == (None if blocks else expected["reward"])
        failed += blocks
    assert failed > 0


def test_a_job_stops_when_most_episodes_fail_and_names_the_cause(tmp_path, caller):
    code = FRAGILE.replace("self.n, self.seen = n, []", "raise OSError('no room')")
    job = write_episode_job(tmp_path, caller(), code, environment={"python": "play.py:Room"})
    log = train(job, *ONE_PROCESS, code=1).log
    assert "episodes keep failing, 16 of 16" in log
    assert "OSError at play.py line" in log


def test_a_lost_workers_episodes_start_again_with_fresh_environments(tmp_path, caller, sound):
    """The first attempt's call returns after its worker has gone, and nobody hears of it."""
    hold = "(HERE / 'held').touch(); [time.sleep(0.05) for _ in iter((HERE / 'go').exists, True)]"
    job = job_with(tmp_path, caller(), hold, shuffle_dataset=True)
    with start_training(job, "--workers=2", "--set=environment.timeout_seconds=60") as process:
        wait_until((tmp_path / "held").exists, 120)
        # Row 1 is the second to be dealt.
        other = process.child("worker 0")
        os.kill(other, signal.SIGSTOP)
        os.kill(process.child("worker 1"), signal.SIGKILL)
        process.wait_for("dropped worker 1")
        (tmp_path / "go").touch()
        os.kill(other, signal.SIGCONT)
        log = process.wait()
    assert "go to other workers" in log
    played = [
        [(line["completion_ids"], line["reward"]) for line in lines]
        for lines in (Run(tmp_path / "out").completions(), sound)
    ]
    assert played[0] == played[1]


def test_the_example_server_is_played_over_grpc_with_a_token_and_may_restart(tmp_path):
    model = calling_model(
        "qwen3", tmp_path / "model", [("guess", {"number": 3}), ("guess", {"number": 7})]
    )
    variables = python_environment(COHORT_REWARD_TOKEN="s3cret")

    def serve(address):
        script = ROOT / "examples/environments/grpc_server.py"
        server = subprocess.Popen(
            [sys.executable, script, address], env=variables, stdout=subprocess.PIPE, text=True
        )
        return server, server.stdout.readline().split()[-1]

    server, address = serve("127.0.0.1:0")
    try:
        rows = [{"prompt": "Guess my number.", "secret": 7}]
        environment = {"grpc": address, "token_env": "COHORT_REWARD_TOKEN"}
        job = write_episode_job(
            tmp_path,
            model,
            "",
            rows,
            environment=environment,
            rewards=None,
            max_steps=30,
            max_tool_calling_iterations=2,
        )
        assert "token" in train(job, *ONE_PROCESS, code=2, env={"COHORT_REWARD_TOKEN": "wrong"}).log
        with start_training(job, *ONE_PROCESS, env={"COHORT_REWARD_TOKEN": "s3cret"}) as process:
            process.wait_for(r"step +2/30")
            server.kill()
            server.communicate()
            server, _ = serve(address)
            process.wait()
    finally:
        server.kill()
        server.communicate()
    lines = Run(tmp_path / "out").completions()
    assert {line["reward"] for line in lines} == {0, 1}
    for line in lines:
        told = [message["content"] for message in line["messages"] if message["role"] == "tool"]
        assert set(told) <= {"higher", "right"}
        assert line["reward"] >= ("right" in told)

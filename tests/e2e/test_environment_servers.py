"""Servers of environments as people write them: with a pool of threads, and with mistakes."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cohort.v1.environment_pb2 import DescribeResponse, PlayResponse
from cohort.v1.environment_pb2_grpc import add_EnvironmentServiceServicer_to_server
from support.episodes import write_episode_job
from support.training import ONE_PROCESS, train

SEEN = PlayResponse.Result(content=[PlayResponse.Block(text="seen")])
BROKEN = PlayResponse.Result(content=[PlayResponse.Block(text="no sandbox")], failed=True)


class Rooms:
    def __init__(self, on_reset, has_score):
        self._on_reset = on_reset
        self._has_score = has_score

    def Describe(self, request, context):
        look = {"name": "look", "parameters": {"type": "object", "properties": {}}}
        tools = json.dumps([{"type": "function", "function": look}])
        return DescribeResponse(tools_json=tools, has_reward=True)

    def Play(self, requests, context):
        sample = next(requests).reset.sample
        yield self._on_reset(sample)
        for request in requests:
            if request.HasField("calls"):
                yield PlayResponse(results=[SEEN] * len(request.calls.calls))
            else:
                yield PlayResponse(reward=sample if self._has_score else None)


@contextlib.contextmanager
def serve(threads=32, on_reset=lambda _: PlayResponse(), has_score=True):
    server = grpc.server(ThreadPoolExecutor(threads))
    add_EnvironmentServiceServicer_to_server(Rooms(on_reset, has_score), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


def play(folder, model, address, code=0, **environment):
    settings = {"rewards": None, "max_tool_calling_iterations": 2, "max_steps": 2}
    job = write_episode_job(
        folder, model, "", environment={"grpc": address, **environment}, **settings
    )
    return train(job, *ONE_PROCESS, code=code)


def test_max_concurrency_gives_the_same_episodes_from_a_server_with_few_threads(tmp_path, caller):
    with serve() as address:
        expected = play(tmp_path / "many", caller(), address)
    with serve(threads=4) as address:
        run = play(tmp_path, caller(), address, max_concurrency=4)
        refused = play(tmp_path / "small", caller(), address, code=2, max_concurrency=3)
    for name in ("completion_ids", "reward"):
        assert [s[name] for s in run.completions()] == [s[name] for s in expected.completions()]
    assert "max_concurrency must be at least num_generations, 4" in refused.log


def test_a_server_with_too_few_threads_stops_the_job_and_the_error_names_the_setting(
    tmp_path, caller
):
    with serve(threads=1) as address:
        run = play(tmp_path, caller(), address, code=1, timeout_seconds=1)
    assert "episodes keep failing" in run.log
    assert "set environment.max_concurrency" in run.log


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (PlayResponse(results=[BROKEN]), 'reset failed: "no sandbox"'),
        (PlayResponse(results=[SEEN, SEEN]), "2 results for a reset"),
        (PlayResponse(reward=1), "a reward before the finish"),
    ],
    ids=["failed", "two results", "early reward"],
)
def test_a_job_stops_when_most_resets_go_wrong(tmp_path, caller, response, cause):
    with serve(on_reset=lambda sample: response if sample else PlayResponse()) as address:
        run = play(tmp_path, caller(), address, code=1)
    assert "episodes keep failing, 12 of 16" in run.log
    assert cause in run.log


def test_a_run_without_any_score_says_so(tmp_path, caller):
    with serve(has_score=False) as address:
        run = play(tmp_path, caller(), address)
    assert "untrained: no reward applied to any completion" in run.log

"""The job client against a scripted service, for the faults that a real one rarely has."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cohort import Client, CohortError, JobError
from cohort.v1 import job_service_pb2 as api
from support.reward_servers import closed_port


@contextlib.contextmanager
def client_of(**methods):
    """Each method is `function(request, context)`, and a stream is a generator."""
    handlers = {}
    for name, function in methods.items():
        streams = name in ("WatchJob", "DownloadAdapter")
        kind = (
            grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
        )
        parse = getattr(api, f"{name}Request").FromString
        handlers[name] = kind(function, parse, lambda reply: reply.SerializeToString())
    service = grpc.method_handlers_generic_handler("cohort.v1.JobService", handlers)
    server = grpc.server(ThreadPoolExecutor(2), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with Client(f"localhost:{port}", token="s3") as client:
            yield client
    finally:
        server.stop(0).wait()


def test_a_submission_is_retried_under_one_request_id():
    ids = []

    def submit(request, context):
        assert ("authorization", "Bearer s3") in context.invocation_metadata()
        ids.append(request.request_id)
        if len(ids) < 3:
            context.abort(grpc.StatusCode.UNAVAILABLE, "restarting")
        return api.Job(id="a", state="QUEUED", spec=request.spec)

    with client_of(SubmitJob=submit) as client:
        job = client.submit({"model": "tiny"}, seed=7)
    assert (job.state, job.reward, job.spec) == ("queued", None, {"model": "tiny", "seed": 7})
    assert ids[0] and ids == [ids[0]] * 3


def test_a_list_follows_the_pages():
    def pages(request, context):
        assert request.states == [api.Job.FAILED]
        token = request.page_token + "x"
        return api.ListJobsResponse(jobs=[{"id": token}], next_page_token=token * (len(token) < 3))

    with client_of(ListJobs=pages) as client:
        assert [job.id for job in client.jobs("failed")] == ["x", "xx", "xxx"]


def test_a_watch_reconnects_without_a_gap_and_raises_the_jobs_error():
    def watch(request, context):
        step = request.after_sequence + 1
        yield api.WatchJobResponse(sequence=step - 1, job={"id": "a", "state": "RUNNING"})
        measures = {"step": step, "values": {"reward": step / 4}}
        yield api.WatchJobResponse(sequence=step, event={"step": measures})
        if step < 3:
            context.abort(grpc.StatusCode.UNAVAILABLE, "restarting")
        yield api.WatchJobResponse(
            sequence=step, job={"id": "a", "state": "FAILED", "error": "why"}
        )

    steps = []
    with client_of(WatchJob=watch) as client, pytest.raises(JobError, match="job a failed: why"):
        steps.extend(client.watch("a"))
    assert steps == [{"step": step, "reward": step / 4} for step in (1, 2, 3)]


def test_a_broken_download_starts_again_and_overwrites_nothing(tmp_path):
    tries = []

    def download(request, context):
        tries.append(request.id)
        yield api.FileChunk(name="weights", size=4, data=b"ab")
        if len(tries) == 1:
            context.abort(grpc.StatusCode.UNAVAILABLE, "restarting")
        yield api.FileChunk(name="weights", size=4, data=b"cd")

    with client_of(DownloadAdapter=download) as client:
        client.download("a", tmp_path / "out")
        with pytest.raises(FileExistsError):
            client.download("a", tmp_path / "out")
    assert list(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out/weights"]
    assert (tmp_path / "out/weights").read_bytes() == b"abcd"


@pytest.mark.parametrize(("name", "size"), [("weights", 3), ("../../outside", 2)])
def test_a_wrong_download_leaves_nothing(tmp_path, name, size):
    def download(request, context):
        yield api.FileChunk(name=name, size=size, data=b"ab")

    with client_of(DownloadAdapter=download) as client, pytest.raises(CohortError, match=name):
        client.download("a", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_absent_service_is_named():
    with closed_port() as address, pytest.raises(CohortError, match=address) as error:
        Client(address, timeout=0.2).jobs()
    assert error.value.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED")


def test_the_token_does_not_cross_a_network_in_the_clear():
    with pytest.raises(ValueError, match="unencrypted"):
        Client("learner.invalid:7000", token="s3")

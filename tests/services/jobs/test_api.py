"""The job API as another gRPC implementation sees it."""

import contextlib
import json
import re

import grpc
import pytest
from cohort.v1.job_service_pb2 import Job
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from support.paths import ROOT
from support.programs import program, run_program
from support.reward_servers import wait_until


@contextlib.contextmanager
def refused(code, text=""):
    with pytest.raises(grpc.RpcError) as error:
        yield
    assert error.value.code() == code
    assert text in error.value.details()


def describe(update):
    return Job.State.Name(update.job.state) if update.HasField("job") else update.event.step.step


def test_health_and_reflection_answer(service):
    health = health_pb2_grpc.HealthStub(service.api.channel)
    reply = health.Check(health_pb2.HealthCheckRequest(), timeout=10)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING
    pool = DescriptorPool(ProtoReflectionDescriptorDatabase(service.api.channel))
    assert "WatchJob" in pool.FindServiceByName("cohort.v1.JobService").methods_by_name


def test_grpcurl_submits_the_manuals_job(service):
    example = re.search(r"```sh\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1]
    command = example.replace("\\\n", "").replace("127.0.0.1:7000", service.address)
    assert service.address in command
    job = json.loads(run_program("sh", "-c", command.replace("grpcurl", program("grpcurl"), 1)))
    assert service.api.GetJob(id=job["id"]).request_id == "first"


def test_errors_have_standard_codes(service):
    api = service.api
    for method in (api.GetJob, api.CancelJob, api.PauseJob, api.ResumeJob):
        with refused(StatusCode.NOT_FOUND, "job-0"):
            method(id="job-0")
    for method in (api.WatchJob, api.DownloadAdapter):
        with refused(StatusCode.NOT_FOUND):
            list(method(id="'; DROP TABLE jobs; --"))
    for method in (api.SubmitJob, api.ValidateJob):
        with refused(StatusCode.INVALID_ARGUMENT, "model is missing"):
            method()
        with refused(StatusCode.PERMISSION_DENIED, "output_dir"):
            method(spec=service.spec(output_dir="../out"))
    with refused(StatusCode.INVALID_ARGUMENT, "request_id"):
        api.SubmitJob(spec=service.spec(), request_id="x" * 129)
    for request in ({"page_token": "x"}, {"page_size": -1}, {"states": [99]}):
        with refused(StatusCode.INVALID_ARGUMENT):
            api.ListJobs(**request)
    assert not api.ListJobs().jobs
    with refused(StatusCode.FAILED_PRECONDITION, "running"):
        list(api.DownloadAdapter(id=service.submit("hold")))


def test_pages_hold_each_job_once_while_more_arrive(start_service):
    service = start_service("--max-concurrent-jobs=1")
    ids = [service.submit("hold")] + [service.submit() for _ in range(5)]
    pages, token = [], ""
    while token or not pages:
        page = service.api.ListJobs(page_size=2, page_token=token)
        pages.append([job.id for job in page.jobs])
        token = page.next_page_token
        service.submit()
    assert pages == [ids[5:3:-1], ids[3:1:-1], ids[1::-1]]
    assert [job.id for job in service.api.ListJobs(states=["RUNNING"]).jobs] == ids[:1]


def test_a_page_of_large_jobs_fits_a_default_client(service):
    for _ in range(6):
        service.submit("x" * 900_000)
    page = service.api.ListJobs()
    assert len(page.jobs) + len(service.api.ListJobs(page_token=page.next_page_token).jobs) == 6


def test_a_watch_reconnects_across_a_kill_without_a_gap_or_a_repeat(service):
    job_id = service.submit("hold")
    stream = service.api.WatchJob(id=job_id)
    before = [next(stream), next(stream)]
    assert list(map(describe, before)) == ["RUNNING", 1]
    service.kill()
    with refused(StatusCode.UNAVAILABLE):
        next(stream)
    service.release()
    service.start()
    after = list(service.api.WatchJob(id=job_id, after_sequence=before[-1].sequence))
    assert [describe(update) for update in after if update.HasField("event")] == [2, 3]
    assert (after[-1].job.state, after[-1].job.attempts) == (Job.SUCCEEDED, 2)


def test_a_finished_job_comes_after_all_its_events(service):
    job_id = service.submit(max_steps=250)
    service.api.await_state(job_id, Job.SUCCEEDED)
    assert list(map(describe, service.api.WatchJob(id=job_id))) == [*range(1, 251), "SUCCEEDED"]


def test_a_waiting_job_is_checked_again_when_it_starts(start_service):
    service = start_service("--max-concurrent-jobs=1")
    service.submit("hold")
    job_id = service.submit(output_dir="out")
    (service.folder / "private").mkdir()
    (service.root / "out").symlink_to(service.folder / "private")
    service.release()
    assert "leads outside" in service.api.await_state(job_id, Job.FAILED).error
    assert not any((service.folder / "private").iterdir())


def test_a_download_follows_no_link_out_of_the_data_root(service):
    job_id = service.submit(output_dir="out")
    service.api.await_state(job_id, Job.SUCCEEDED)
    (service.root / "out/adapter/z").symlink_to(service.folder / "learner-1.log")
    with refused(StatusCode.PERMISSION_DENIED):
        next(service.api.DownloadAdapter(id=job_id))


def test_requests_are_limited(start_service):
    service = start_service("--max-requests-per-second", 2)
    with refused(StatusCode.RESOURCE_EXHAUSTED, "2 requests a second"):
        for _ in range(100):
            service.api.ListJobs()


def test_streams_are_limited_and_one_that_is_dropped_frees_its_place(start_service):
    service = start_service("--max-streams", 1)
    job_id = service.submit("hold")
    first = service.api.WatchJob(id=job_id)
    next(first)
    with refused(StatusCode.RESOURCE_EXHAUSTED, "watches"):
        next(service.api.WatchJob(id=job_id))
    first.cancel()

    def admitted():
        with contextlib.suppress(grpc.RpcError):
            return next(service.api.WatchJob(id=job_id))

    wait_until(admitted)


def test_two_learners_cannot_share_a_state_folder(service):
    with service.launch("127.0.0.1:0") as second:
        assert "Another learner is using this --state-dir" in second.wait(1)

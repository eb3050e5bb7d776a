"""A client of the job API that `cohort learner` serves."""

import os
import random
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf import json_format
from google.protobuf.message import Message

from cohort._address import Address
from cohort._channel import FilePath, default_token, plain_channel, tls_channel
from cohort._job_spec import to_spec
from cohort.v1 import job_service_pb2 as api
from cohort.v1.event_pb2 import JobEvent, Usage
from cohort.v1.job_pb2 import JobSpec

__all__ = ["Client", "CohortError", "Job", "JobError"]

_Reply = TypeVar("_Reply", bound=Message)
_Result = TypeVar("_Result")
_SERVICE = "/cohort.v1.JobService/"
_DOWNLOAD_SECONDS = 3600
_MAX_JOB_BYTES = 1 << 20


@dataclass(frozen=True)
class Job:
    """A job as it was when the service answered."""

    id: str
    state: str  # queued, running, pausing, paused, cancelling, cancelled, succeeded or failed.
    step: int
    total_steps: int
    reward: float | None  # The last step's mean.
    error: str
    priority: int
    create_time: datetime
    spec: dict[str, Any] = field(repr=False)  # With every default filled in.
    loss: float | None = None  # The last step's.
    user: str = ""
    sweep: str = ""
    best_held_out_reward: float | None = None
    usage: dict[str, float] = field(default_factory=dict, repr=False)

    @property
    def finished(self) -> bool:
        return self.state in ("cancelled", "succeeded", "failed")


class CohortError(Exception):
    """A call failed. `code` names its gRPC status, as in NOT_FOUND."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class JobError(Exception):
    """A job that was being waited for failed or was cancelled."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        outcome = f"failed: {self.job.error}" if self.job.state == "failed" else "was cancelled"
        return f"job {self.job.id} {outcome}"


def _to_dict(spec: JobSpec) -> dict[str, Any]:
    settings = json_format.MessageToDict(spec, preserving_proto_field_name=True)
    # JSON's rules turn 64-bit numbers into text.
    return settings | {f.name: v for f, v in spec.ListFields() if isinstance(v, int)}


def _to_amounts(usage: Usage) -> dict[str, float]:
    return {amount.name: getattr(usage, amount.name) for amount in usage.DESCRIPTOR.fields}


def _to_job(job: api.Job) -> Job:
    return Job(
        id=job.id,
        state=api.Job.State.Name(job.state).lower(),
        step=job.step,
        total_steps=job.total_steps,
        reward=job.reward if job.HasField("reward") else None,
        loss=job.loss if job.HasField("loss") else None,
        error=job.error,
        priority=job.priority,
        create_time=job.create_time.ToDatetime().replace(tzinfo=timezone.utc),
        spec=_to_dict(job.spec),
        user=job.user,
        sweep=job.sweep,
        best_held_out_reward=(
            job.best_held_out_reward.value if job.HasField("best_held_out_reward") else None
        ),
        usage=_to_amounts(job.usage),
    )


def _id(job: Job | str) -> str:
    return job if isinstance(job, str) else job.id


def _save(chunks: Iterable[api.FileChunk], folder: Path) -> None:
    for (name, size), parts in groupby(chunks, lambda chunk: (chunk.name, chunk.size)):
        if name in ("", "..") or Path(name).name != name:
            raise CohortError(f"the service sent a file named {name!r}", "DATA_LOSS")
        with (folder / name).open("wb") as file:
            if sum(file.write(part.data) for part in parts) != size:
                raise CohortError(f"{name} arrived with the wrong size", "DATA_LOSS")


class _Retries:
    """Waits between the tries of one call, until the service has been away for too long."""

    def __init__(self, server: str, patience: float) -> None:
        self._server = server
        self._patience = patience
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._delay = 0.1

    def wait_or_raise(self, error: grpc.RpcError) -> None:
        code, message = error.code(), error.details() or ""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._patience
        trailers = error.trailing_metadata() or ()
        too_fast = any(trailer.key == "grpc-retry-pushback-ms" for trailer in trailers)
        if (code == grpc.StatusCode.UNAVAILABLE or too_fast) and time.monotonic() < self._deadline:
            time.sleep(self._delay * random.uniform(0.5, 1.5))
            self._delay = min(2 * self._delay, 2)
            return
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            message = f"no answer from {self._server}: {message}"
        raise CohortError(message, code.name) from None


class Client:
    """Submits and follows jobs. One client may be used from several threads.

    `timeout` is the limit on a call in seconds, and how long the service may be out of reach.
    The other settings are those of the command line's flags of the same names.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        tls: bool = False,
        tls_ca: FilePath | None = None,
        tls_cert: FilePath | None = None,
        tls_key: FilePath | None = None,
        tls_server_name: str | None = None,
        insecure: bool = False,
        timeout: float = 60,
    ) -> None:
        self._server = server = server or os.environ.get("COHORT_SERVER") or "127.0.0.1:7000"
        self._timeout = timeout
        use_default = token is None
        token = (os.environ.get("COHORT_TOKEN", "") if token is None else token).strip()
        if use_default and not token and Address.parse(server).is_loopback:
            token = default_token()
        if not all("!" <= character <= "~" for character in token):
            raise ValueError("the token must be one word of ASCII")
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        tls_ca = tls_ca or os.environ.get("COHORT_TLS_CA")
        if tls or tls_ca or tls_cert or tls_key or tls_server_name:
            self._channel = tls_channel(server, tls_ca, tls_cert, tls_key, tls_server_name)
        elif token and not insecure and not Address.parse(server).is_loopback:
            raise ValueError(
                f"the token would go to {server} unencrypted. "
                "Pass tls=True or tls_ca, or on a trusted network insecure=True."
            )
        else:
            self._channel = plain_channel(server)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def submit(
        self,
        job: FilePath | Mapping[str, Any],
        /,
        *,
        priority: int = 0,
        request_id: str | None = None,
        sweep: str = "",
        weight: float | None = None,
        **overrides: Any,
    ) -> Job:
        """Queues a job file or a mapping, whose paths start at the service's data root.

        Submitting again with the same `request_id` returns the first job.
        """
        request = api.SubmitJobRequest(
            spec=to_spec(self._settings(job), overrides),
            request_id=request_id or uuid.uuid4().hex,
            priority=priority,
            sweep=sweep,
            weight=weight,
        )
        return _to_job(self._call("SubmitJob", request, api.Job))

    def validate(self, job: FilePath | Mapping[str, Any], /, **overrides: Any) -> dict[str, Any]:
        """Makes the checks of `submit`, and returns the settings that the job would run with."""
        request = api.ValidateJobRequest(spec=to_spec(self._settings(job), overrides))
        return _to_dict(self._call("ValidateJob", request, JobSpec))

    def get(self, job: Job | str) -> Job:
        return _to_job(self._call("GetJob", api.GetJobRequest(id=_id(job)), api.Job))

    def jobs(self, *states: str, sweep: str = "") -> list[Job]:
        """All jobs, or those in the given states, newest first."""
        request = api.ListJobsRequest(
            page_size=200, states=[state.upper() for state in states], sweep=sweep
        )
        found: list[Job] = []
        while True:
            page = self._call("ListJobs", request, api.ListJobsResponse)
            found.extend(map(_to_job, page.jobs))
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def cancel(self, job: Job | str) -> Job:
        """A running job saves a checkpoint first, so it may still be `cancelling`."""
        return _to_job(self._call("CancelJob", api.CancelJobRequest(id=_id(job)), api.Job))

    def pause(self, job: Job | str) -> Job:
        return _to_job(self._call("PauseJob", api.PauseJobRequest(id=_id(job)), api.Job))

    def resume(self, job: Job | str) -> Job:
        """Queues a paused, failed or cancelled job again, from its last checkpoint."""
        return _to_job(self._call("ResumeJob", api.ResumeJobRequest(id=_id(job)), api.Job))

    def delete(self, job: Job | str, *, output: bool = False) -> None:
        """Removes a finished job, and with `output` its adapter, checkpoints and logs too."""
        self._call("DeleteJob", api.DeleteJobRequest(id=_id(job), output=output), api.Job)

    def usage(self) -> dict[str, dict[str, float]]:
        """The tokens and seconds that the caller has used, or for an admin each user."""
        reply = self._call("GetUsage", api.GetUsageRequest(), api.GetUsageResponse)
        return {name: _to_amounts(usage) for name, usage in reply.users.items()}

    def watch(self, job: Job | str) -> Iterator[dict[str, float]]:
        """Yields the lines of the job's metrics.jsonl, from the first, until the job ends.

        Raises JobError unless the job succeeds. One that goes back to a checkpoint repeats steps.
        """
        for event in self.events(job):
            if event.HasField("step"):
                yield {**event.step.values, "step": event.step.step}

    def wait(self, job: Job | str) -> Job:
        """Returns the job once it has succeeded, or raises JobError."""
        for _ in self.events(job):
            pass
        return self.get(job)

    def events(self, job: Job | str) -> Iterator[JobEvent]:
        """As `watch`, with evaluations, warnings, checkpoints and all the other events."""
        request = api.WatchJobRequest(id=_id(job))
        retries = _Retries(self._server, self._timeout)
        latest = None
        while True:
            stream = self._stream("WatchJob", request, api.WatchJobResponse, None)
            try:
                for reply in stream:
                    retries.reset()
                    if reply.HasField("job"):
                        latest = _to_job(reply.job)
                    else:
                        request.after_sequence = reply.sequence
                        yield reply.event
                break
            except grpc.RpcError as error:
                retries.wait_or_raise(error)
            finally:
                stream.cancel()
        if latest is None or not latest.finished:
            raise CohortError("the service ended the watch before the job", "INTERNAL")
        if latest.state != "succeeded":
            raise JobError(latest)

    def download(self, job: Job | str, folder: FilePath) -> Path:
        """Saves a job's adapter in a new or empty folder, whole or not at all.

        Before the job has succeeded, that is the adapter of its newest checkpoint.
        """
        target = Path(folder).resolve()
        if target.exists() and any(target.iterdir()):
            raise FileExistsError(f"{folder} is not empty")
        target.parent.mkdir(parents=True, exist_ok=True)
        request = api.DownloadAdapterRequest(id=_id(job))

        def attempt() -> None:
            stream = self._stream("DownloadAdapter", request, api.FileChunk, _DOWNLOAD_SECONDS)
            try:
                with tempfile.TemporaryDirectory(prefix=".cohort-", dir=target.parent) as scratch:
                    staged = Path(scratch, "adapter")
                    staged.mkdir()
                    _save(stream, staged)
                    staged.rename(target)
            finally:
                stream.cancel()

        self._retrying(attempt)
        return Path(folder)

    def _retrying(self, attempt: Callable[[], _Result]) -> _Result:
        retries = _Retries(self._server, self._timeout)
        while True:
            try:
                return attempt()
            except grpc.RpcError as error:
                retries.wait_or_raise(error)

    def _settings(self, job: FilePath | Mapping[str, Any]) -> Mapping[str, Any]:
        """The service reads a file, so that it means what it does to the `cohort` command."""
        if isinstance(job, Mapping):
            return job
        with open(job, "rb") as file:
            content = file.read(_MAX_JOB_BYTES + 1)
        name = os.fsencode(job).decode(errors="replace")
        try:
            spec = self._call("ParseJob", api.ParseJobRequest(content=content, name=name), JobSpec)
        except CohortError as error:
            if error.code == "INVALID_ARGUMENT":
                raise ValueError(str(error)) from None
            raise
        return _to_dict(spec)

    def _call(self, method: str, request: Message, reply: type[_Reply]) -> _Reply:
        call: Any = self._channel.unary_unary(_SERVICE + method)
        data = request.SerializeToString()
        return reply.FromString(self._retrying(lambda: call(data, self._timeout, self._metadata)))

    def _stream(
        self, method: str, request: Message, reply: type[Message], timeout: float | None
    ) -> Any:
        call: Any = self._channel.unary_stream(_SERVICE + method, None, reply.FromString)
        return call(request.SerializeToString(), timeout, self._metadata)

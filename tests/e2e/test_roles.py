"""Every RPC and HTTP path of a real learner, as each role, on one's own job and on another's."""

import json
import re
import ssl
import threading
import urllib.error
import urllib.request

import grpc
import pytest
from cohort._channel import default_token
from cohort.v1.job_service_pb2 import Job
from google.protobuf import descriptor_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from PIL import Image
from support.job_api import Api
from support.job_service import small_spec
from support.programs import certificate
from support.reward_servers import wait_until
from support.training import Process, Service, write_rows

ROLES = {"owner": "user", "other": "user", "nodes": "worker", "ops": "admin"}
CALLERS = ("stranger", *ROLES, "service")
OK, U, D, N = "OK", "UNAUTHENTICATED", "PERMISSION_DENIED", "NOT_FOUND"
# What each of CALLERS gets, where a call is about a job that `owner` has finished.
ANYONE, ANY_USER, ITS_OWNER = (OK,) * 6, (U, OK, OK, D, OK, OK), (U, OK, N, D, OK, OK)
RPCS = {
    "cohort.v1.JobService/SubmitJob": ANY_USER,
    "cohort.v1.JobService/ValidateJob": ANY_USER,
    "cohort.v1.JobService/ParseJob": ANY_USER,
    "cohort.v1.JobService/ListJobs": ANY_USER,
    "cohort.v1.JobService/GetUsage": ANY_USER,
    "cohort.v1.JobService/GetJob": ITS_OWNER,
    "cohort.v1.JobService/WatchJob": ITS_OWNER,
    "cohort.v1.JobService/DownloadAdapter": ITS_OWNER,
    "cohort.v1.JobService/DeleteJob": ITS_OWNER,
    "cohort.v1.JobService/CancelJob": ITS_OWNER,
    "cohort.v1.JobService/PauseJob": ITS_OWNER,
    "cohort.v1.JobService/ResumeJob": ITS_OWNER,
    "cohort.v1.JobService/BackUpStore": (U, D, D, D, OK, OK),
    "cohort.v1.RolloutService/Work": (U, D, D, OK, OK, OK),
    "grpc.health.v1.Health/Check": ANYONE,
    "grpc.health.v1.Health/Watch": ANYONE,
    "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": ANYONE,
}
PAGES = {
    "/healthz": (200,) * 6,
    "/readyz": (200,) * 6,
    "/metrics": (401, 403, 403, 200, 200, 200),
    "/": (401, 200, 404, 403, 200, 200),
    "/report.json": (401, 200, 404, 403, 200, 200),
}
SECRET = "swordfish"


def token_of(name):
    return default_token() if name == "service" else f"the-token-of-{name}-0123456789"


def write_users(folder, **more):
    users = [{"name": name, "role": role, "token": token_of(name)} for name, role in ROLES.items()]
    users += [{"name": name, "token": token_of(name), **rest} for name, rest in more.items()]
    (folder / "users.new").write_text(json.dumps({"users": users}))
    return (folder / "users.new").replace(folder / "users.yaml")


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("root")
    models = [f"--model-dir={tiny(family)}" for family in ("qwen3", "qwen3_vl")]
    flags = (f"--users={write_users(root)}", "--allow-python-rewards", "--local-worker", *models)
    with Service(root, *flags, workers=0) as service:
        service.api_of = {name: Api(service.address, token=token_of(name)) for name in CALLERS}
        service.spec = small_spec(root, tiny(), [{"prompt": SECRET}])
        yield service


def run_job(service, name, state=Job.SUCCEEDED, **settings):
    job = service.api_of[name].SubmitJob(spec=service.spec | settings)
    return service.api.await_state(job.id, state)


@pytest.fixture(scope="module")
def owned(service):
    return run_job(service, "owner")


def code_of(call):
    try:
        reply = call()
        if isinstance(reply, grpc.Call):
            next(reply)
            reply.cancel()
    except grpc.RpcError as error:
        return error.code().name
    return OK


def get(service, name, path, context=None):
    request = urllib.request.Request(service.http + path)
    request.add_header("Authorization", f"Bearer {token_of(name)}")
    try:
        with urllib.request.urlopen(request, timeout=60, context=context) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_the_tables_have_all_that_the_service_offers(service):
    def reflect(**request):
        stub = reflection_pb2_grpc.ServerReflectionStub(service.api.channel)
        ask = reflection_pb2.ServerReflectionRequest(**request)
        return next(stub.ServerReflectionInfo(iter([ask])))

    methods = {"grpc.health.v1.Health/Check", "grpc.health.v1.Health/Watch"}  # gRPC hides these.
    for listed in reflect(list_services="").list_services_response.service:
        files = reflect(file_containing_symbol=listed.name).file_descriptor_response
        for file in map(descriptor_pb2.FileDescriptorProto.FromString, files.file_descriptor_proto):
            for each in file.service:
                if f"{file.package}.{each.name}" == listed.name:
                    methods |= {f"{listed.name}/{method.name}" for method in each.method}
    assert methods == set(RPCS)
    assert set(get(service, "ops", "/missing")[1].splitlines()[1:]) == set(PAGES)


@pytest.mark.parametrize("rpc", RPCS)
def test_each_role_gets_what_the_table_says_of_a_call(service, owned, rpc):
    method = rpc.split("/")[1]

    def call(name):
        api = service.api_of[name]
        if "JobService" not in rpc:
            over = threading.Event()

            def requests():
                yield b":\x00" if "Reflection" in rpc else b""  # It asks for the services.
                over.wait(60 if method == "Work" else 0)

            stream = api.channel.stream_stream(f"/{rpc}")(requests(), 60, api.metadata())
            stream.add_done_callback(lambda _: over.set())
            return stream
        if method in ("SubmitJob", "ValidateJob"):
            return getattr(api, method)(spec=service.spec)
        if RPCS[rpc] is not ITS_OWNER:
            return getattr(api, method)(**{"content": "e30="} if method == "ParseJob" else {})
        if method in ("GetJob", "WatchJob", "DownloadAdapter"):
            return getattr(api, method)(id=owned.id)
        # A job of its own for each caller, in a state that the call would change.
        job = service.api_of["owner"].SubmitJob(spec=service.spec | {"max_steps": 100_000})
        try:
            if method in ("DeleteJob", "ResumeJob"):
                service.api.CancelJob(id=job.id)
                service.api.await_state(job.id, Job.CANCELLED)
            return getattr(api, method)(id=job.id)
        except grpc.RpcError:
            state = service.api.GetJob(id=job.id).state
            unchanged = (
                (Job.CANCELLED,)
                if method in ("DeleteJob", "ResumeJob")
                else (Job.QUEUED, Job.RUNNING)
            )
            assert state in unchanged
            raise
        finally:
            code_of(lambda: service.api.CancelJob(id=job.id))

    assert tuple(code_of(lambda name=name: call(name)) for name in CALLERS) == RPCS[rpc]


@pytest.mark.parametrize("path", PAGES)
def test_each_role_gets_what_the_table_says_of_a_page(service, path):
    job = run_job(service, "owner")
    replies = [get(service, name, f"{path}?job={job.id}") for name in CALLERS]
    assert tuple(status for status, _ in replies) == PAGES[path]
    for name, (_, text) in zip(CALLERS, replies, strict=True):
        sees = path in ("/", "/report.json") and name in ("owner", "ops", "service")
        assert (SECRET in text) == sees
        if name == "other":
            assert job.id not in get(service, name, path)[1]
    service.api.DeleteJob(id=job.id)
    assert job.id not in get(service, "owner", path)[1]


def test_lists_totals_and_request_ids_are_each_users_own(service, owned):
    owner, other, ops = (service.api_of[name] for name in ("owner", "other", "ops"))
    ids = [api.SubmitJob(spec=service.spec, request_id="same").id for api in (owner, other, other)]
    assert ids[0] != ids[1] == ids[2]
    service.api.await_state(ids[1], Job.SUCCEEDED)
    assert {job.user for job in other.ListJobs().jobs} == set(other.GetUsage().users) == {"other"}
    assert code_of(lambda: other.ListJobs(user="owner")) == D
    assert {job.user for job in ops.ListJobs(user="owner").jobs} == {"owner"}
    assert {"owner", "other"} <= set(ops.GetUsage().users)


def test_a_job_reaches_nothing_of_anothers_or_of_the_service(service, owned, tiny):
    root, theirs, other = service.folder, owned.spec.output_dir, service.api_of["other"]
    admins = run_job(service, "ops", output_dir="elsewhere/run").spec.output_dir
    assert theirs == f"{root}/users/owner/runs/{owned.id}"
    (root / "link").symlink_to(theirs)
    refused = [
        {"output_dir": theirs},
        {"output_dir": "../owner/new"},
        {"output_dir": "."},
        *({"lora": {"init_from": f"{run}/adapter"}} for run in (theirs, admins, root / "link")),
        *({"dataset": {"path": [f"{run}/completions.jsonl"]}} for run in (theirs, admins, "link")),
        {"teacher": {"adapter": f"{theirs}/adapter"}},
        {"chat_template": "users.yaml"},
        {"chat_template": "state/jobs.sqlite-wal"},
        {"rewards": [{"python": "os:getcwd"}]},
    ]
    for settings in refused:
        spec = service.spec | settings
        assert code_of(lambda spec=spec: service.api_of["other"].SubmitJob(spec=spec)) == D, (
            settings
        )
    assert code_of(lambda: other.SubmitJob(spec=service.spec, priority=1)) == D

    # These show only once the job reads them.
    Image.new("RGB", (64, 64)).save(f"{theirs}/scan.png")
    write_rows(root / "scans.jsonl", [{"prompt": "Read.", "image": f"{theirs}/scan.png"}])
    scans = {"model": str(tiny("qwen3_vl")), "dataset": {"path": ["scans.jsonl"]}}
    for settings in [scans, {"dataset": {"path": ["*/*/*/*/completions.jsonl"]}}]:
        assert "another user" in run_job(service, "other", Job.FAILED, **settings).error
    run_job(service, "owner", lora={"init_from": f"runs/{owned.id}/adapter"})


def test_users_change_without_a_restart_and_lose_their_open_streams(service):
    root = service.folder
    guest = Api(service.address, token=token_of("guest"))
    assert code_of(guest.ListJobs) == U
    write_users(root, guest={"max_priority": 3}, spare={"role": "Worker"})
    wait_until(lambda: code_of(guest.ListJobs) == OK)
    job = guest.SubmitJob(spec=service.spec | {"max_steps": 100_000}, priority=3)
    guest.PauseJob(id=job.id)
    watch = guest.WatchJob(id=job.id)
    next(watch)
    rollout = ("rollout", "--device=cpu", f"--learner={service.address}")
    with Process(root / "spare.log", *rollout, env={"COHORT_TOKEN": token_of("spare")}) as worker:
        worker.wait_for("connected to")
        (root / "users.yaml").write_text(f"users: [{{name: guest, tokn: {token_of('guest')}}}]")
        wait_until(lambda: code_of(guest.ListJobs) == OK and "stay as" in service.learner.log())
        write_users(root)
        assert "does not accept this token" in worker.wait(2)
    assert code_of(lambda: list(watch)) == U
    assert not re.search("the-token-of", service.learner.log())
    with Process(root / "user.log", *rollout, env={"COHORT_TOKEN": token_of("owner")}) as worker:
        assert "cannot join as a worker" in worker.wait(2)


def test_a_certificate_names_its_user(tmp_path, tiny):
    names = ("vision-team", "unlisted", "nodes")
    flags = {name: certificate(tmp_path, name) for name in (*names, "learner")}
    (tmp_path / "ca.pem").write_text("".join((tmp_path / f"{n}.pem").read_text() for n in names))
    (tmp_path / "users.yaml").write_text(
        "users:\n- {name: vision, certificate: vision-team}\n"
        "- {name: nodes, certificate: nodes, role: worker}\n"
    )
    demand = (f"--tls-client-ca={tmp_path}/ca.pem", f"--users={tmp_path}/users.yaml")
    trust = (f"--tls-ca={tmp_path}/learner.pem", "--tls-server-name=localhost")
    with Service(tmp_path, *flags["learner"], *demand, f"--model-dir={tiny()}", workers=0) as it:
        it.add_worker(*trust, *flags["nodes"])
        (tmp_path / "job.json").write_text(json.dumps(small_spec(tmp_path, tiny())))
        mine = (*trust, *flags["vision-team"])
        job = json.loads(it.client("submit", tmp_path / "job.json", "--json", *mine))
        assert job["user"] == "vision"
        it.client("watch", job["id"], *mine)
        for name in names[1:]:
            it.client("jobs", *trust, *flags[name], code=2)
        it.http = it.http.replace("http://127.0.0.1", "https://localhost")
        for name, status in zip(names, (200, 401, 403), strict=True):
            context = ssl.create_default_context(cafile=tmp_path / "learner.pem")
            context.load_cert_chain(tmp_path / f"{name}.pem", tmp_path / f"{name}.key")
            assert get(it, "stranger", "/report.json", context)[0] == status

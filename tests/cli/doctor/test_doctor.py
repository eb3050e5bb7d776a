"""`cohort doctor` on this machine, on a stand-in driver, and on constructed readings."""

import json
import os
import socket
import subprocess

import pytest
from support.paths import BUILD, COHORT
from support.reward_servers import closed_port
from support.training import write_job

GIB = 2**30
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
needs_gpu = pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="there is no GPU")


def start(*arguments, env=NO_GPU):
    command = [COHORT, "doctor", *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def finish(process, code=0):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == code, output
    report = json.loads(output)
    return report | {"checks": {check["name"]: check for check in report["checks"]}}


def doctor(*arguments, code=0, **options):
    return finish(start("--json", *arguments, **options), code)


def place(rank, address):
    return f"--rank={rank}", "--world-size=2", "--master-port=" + address.split(":")[1]


def readings(folder, memory_bytes=80 * GIB, **more):
    gpu = {"name": "Card", "architecture": 90, "memory_bytes": memory_bytes}
    gpu |= {"matmul_flops": 600e12, "copy_bytes_per_second": 3e12}
    path = folder / "readings.json"
    path.write_text(json.dumps({"readings": {"gpus": [gpu, gpu], **more}}))
    return path


def test_without_a_gpu_its_checks_are_skipped_and_the_rest_are_made():
    report = doctor()
    for name in ("gpu_code", "pcie", "host_bandwidth", "matmul", "all_reduce", "kernels"):
        assert report["checks"][name]["status"] == "skipped"
    assert report["checks"]["libraries"]["status"] == "ok"
    assert report["readings"]["host"]["name"] == socket.gethostname()
    assert report["readings"]["host"]["cores"] == len(os.sched_getaffinity(0))


def test_the_versions_are_those_of_the_wheels():
    from importlib.metadata import version

    lines = subprocess.check_output([COHORT, "--version"], text=True).splitlines()
    printed = dict(line.split()[:2] for line in lines)
    assert printed["LibTorch"] == version("torch")
    assert printed["NCCL"] == version("nvidia-nccl-cu13")
    assert printed["Arrow"] == version("pyarrow")
    assert version("nvidia-cuda-runtime").startswith(printed["CUDA"] + ".")


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="a real driver would answer")
def test_an_old_driver_and_a_gen_1_slot_are_named_and_can_be_judged_elsewhere(tmp_path):
    report = doctor(code=1, env=os.environ | {"LD_LIBRARY_PATH": str(BUILD / "test/fake_nvml")})
    failed = {name: c["detail"] for name, c in report["checks"].items() if c["status"] == "fail"}
    assert set(failed) >= {"driver", "pcie"}
    assert "12.4" in failed["driver"] and "13.0" in failed["driver"]
    assert "Gen 1" in failed["pcie"]

    (tmp_path / "saved.json").write_text(json.dumps(report))
    text = start("--readings", tmp_path / "saved.json").communicate()[0]
    for check in report["checks"].values():
        assert check["detail"] in text and check["remedy"] in text


def test_a_misspelt_reading_is_refused(tmp_path):
    command = [COHORT, "doctor", "--readings", readings(tmp_path, colectives={})]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "readings.json" in result.stderr and "colectives" in result.stderr


def test_two_doctors_time_the_way_between_them(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")  # As on two machines.
    with closed_port() as address:
        processes = [start("--json", *place(rank, address)) for rank in (1, 0)]
        reports = [finish(process) for process in processes]
    for report in reports:
        timed = report["readings"]["collectives"]
        assert (timed["backend"], timed["ranks"], timed["nodes"]) == ("gloo", 2, 1)
        assert timed["all_reduce_seconds"] > 0 and timed["broadcast_seconds"] > 0
        assert report["checks"]["all_reduce"]["status"] == "ok"


def test_a_doctor_that_does_not_come_is_named():
    with closed_port() as address:
        check = doctor(*place(0, address), "--timeout=1", code=1)["checks"]["all_reduce"]
    assert (check["status"], check["detail"]) == ("fail", "rank 1 of 2 did not join in time")


def test_a_first_doctor_that_does_not_come_is_named_without_a_backtrace(capfd):
    with closed_port() as address:
        check = doctor(*place(1, address), "--timeout=1", code=1)["checks"]["all_reduce"]
    assert check["status"] == "fail"
    assert check["detail"].startswith(f"meeting at {address}: no answer in 1s")
    assert capfd.readouterr().err == ""


def test_a_job_gets_splits_and_a_warning_where_more_gpus_are_slower(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), rows=[{"prompt": "one two three"}], max_completion_length=64)
    link = {"backend": "nccl", "ranks": 2, "nodes": 1, "bytes": GIB, "all_reduce_seconds": 100}
    report = doctor(job, "--readings", readings(tmp_path, collectives=link))
    checked = json.loads(subprocess.check_output([COHORT, "check", job, "--json"]))
    assert report["prediction"]["prompt_tokens"] == checked["prompt_tokens"]["total"]
    rows = report["prediction"]["placements"]
    assert [row["learners"] + row["workers"] for row in rows] == [1, 2, 4, 8, 64]
    assert report["checks"]["job_memory"]["status"] == "ok"
    assert "2 GPUs would be slower than 1" in report["checks"]["job_scaling"]["detail"]
    assert "A prediction, not a measurement" in start(job).communicate()[0]


def test_a_job_that_does_not_fit_is_wrong_input(tmp_path, tiny):
    report = doctor(write_job(tmp_path, tiny()), "--readings", readings(tmp_path, GIB), code=2)
    assert report["checks"]["job_memory"]["status"] == "fail"
    assert report["prediction"]["placements"] == []


@pytest.mark.parametrize("text", ["[]", '{"readings": {"gpus": 3}}'])
def test_bad_readings_are_refused_by_name(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    command = [COHORT, "doctor", "--readings", tmp_path / "bad.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "bad.json" in result.stderr


@needs_gpu
def test_a_gpu_is_measured():
    report = doctor(env=os.environ)
    for name in ("driver", "gpu_code", "matmul", "kernels"):
        assert report["checks"][name]["status"] == "ok", report["checks"][name]
    for gpu in report["readings"]["gpus"]:
        assert 1e12 < gpu["matmul_flops"] < 1e16
        assert 1e8 < gpu["host_to_device_bytes_per_second"] < gpu["copy_bytes_per_second"]

"""One `cohort learner` and one `cohort rollout`, which take all of this file's jobs in turn."""

import ctypes
import json
import os
import shutil

import pytest
from cohort.v1.job_service_pb2 import Job
from PIL import Image
from support.job_service import finish, submit
from support.reward_servers import StepLimit
from support.training import Service, write_rows


@pytest.fixture(scope="module")
def limit():
    with StepLimit() as server:
        yield server


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny, limit):
    models = [f"--model-dir={tiny(family)}" for family in ("qwen3", "qwen3_vl")]
    with Service(
        tmp_path_factory.mktemp("root"), *models, f"--allow-reward={limit.address}"
    ) as service:
        yield service
        assert service.learner.popen.poll() is None and service.workers[0].popen.poll() is None


def test_a_job_goes_from_submit_to_download_and_its_rows_stay_private(service, tiny, tmp_path):
    rows = [{"prompt": "The password is swordfish."}]
    job_id = submit(service, tiny(), rows)
    assert "step 2/2" in service.client("watch", job_id)
    service.client("download", job_id, tmp_path)
    result = finish(service, job_id)
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == result.adapter_bytes
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 4
    assert "swordfish" not in service.metrics() + service.learner.log() + service.workers[0].log()


def test_a_failing_job_leaves_the_service_to_the_next(service, tiny):
    bad_row = submit(service, tiny(), [{"text": "x"}])
    too_small = submit(service, tiny(), kv_cache_tokens=32)
    finish(service, submit(service, tiny()))
    assert "row 0" in service.api.await_state(bad_row, Job.FAILED).error
    assert "kv_cache_tokens" in service.api.await_state(too_small, Job.FAILED).error
    service.client("watch", too_small, code=2)


def test_a_job_that_is_paused_for_another_ends_as_an_unbroken_one_does(service, tiny, limit):
    settings = {"rewards": [{"grpc": limit.address}], "max_steps": 16}
    limit.steps = 12
    job_id = submit(service, tiny(), save_steps=0, **settings)
    service.api.await_step(job_id, 2)
    service.api.PauseJob(id=job_id)
    assert service.api.await_state(job_id, Job.PAUSED).step < 16
    limit.steps = 16

    # The worker then holds a later version, of another job's adapter.
    unbroken = finish(service, submit(service, tiny(), **settings))
    service.client("resume", job_id)
    resumed = finish(service, job_id)
    assert resumed.completions() == unbroken.completions()
    assert resumed.adapter_bytes == unbroken.adapter_bytes


def test_a_finished_job_can_be_trained_further_but_not_under_other_maths(service, tiny):
    first = finish(service, submit(service, tiny(), output_dir="further")).metrics
    changed = submit(service, tiny(), output_dir="further", max_steps=4, beta=0.1)
    assert "beta was 0 and is now 0.1" in service.api.await_state(changed, Job.FAILED).error
    longer = finish(service, submit(service, tiny(), output_dir="further", max_steps=4)).metrics
    assert longer[:2] == first and len(longer) == 4


def test_the_base_model_stays_loaded_until_its_files_change(service, tiny):
    model = shutil.copytree(tiny(), service.folder / "own-model")
    weights = model / "model.safetensors"

    def reads_the_weights():
        libc, in_open = ctypes.CDLL(None), 0x20
        with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
            assert libc.inotify_add_watch(events.fileno(), bytes(weights), in_open) >= 0
            finish(service, submit(service, model))
            return events.read(4096) is not None

    assert reads_the_weights()
    assert not reads_the_weights()
    weights.touch()
    assert reads_the_weights()


@pytest.mark.parametrize("way", ["absolute", "dots", "link", "glob"])
def test_rows_and_images_cannot_come_from_outside_the_data_root(service, tiny, tmp_path, way):
    Image.new("RGB", (64, 64)).save(tmp_path / "private.png")
    write_rows(tmp_path / "private.jsonl", [{"prompt": "private"}])
    links = service.folder / f"links-{way}"
    links.mkdir()
    for name in ("private.png", "private.jsonl"):
        (links / name).symlink_to(tmp_path / name)
    image = {
        "dots": f"{'../' * 30}{tmp_path}/private.png",
        "link": f"{links}/private.png",
    }.get(way, f"{tmp_path}/private.png")
    rows = [{"prompt": [{"role": "user", "content": "Read it."}], "image": image}]
    settings = {"dataset": {"path": [f"{links}/*.jsonl"]}} if way == "glob" else {}
    job_id = submit(service, tiny("qwen3_vl"), rows, **settings)
    assert "leads outside" in service.api.await_state(job_id, Job.FAILED).error

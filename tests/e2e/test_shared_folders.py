"""A service's job that goes on in the output folder of an earlier one."""

import grpc
import pytest
from cohort.v1.job_service_pb2 import Job
from support.job_service import finish, submit
from support.training import Service


@pytest.mark.parametrize("ending", [Job.SUCCEEDED, Job.CANCELLED], ids=Job.State.Name)
def test_a_download_never_gives_a_later_jobs_adapter(tmp_path, tiny, ending):
    with Service(tmp_path, "--local-worker", f"--model-dir={tiny()}", workers=0) as service:
        steps = 2 if ending == Job.SUCCEEDED else 100_000
        first = submit(service, tiny(), output_dir="out", max_steps=steps)
        if ending == Job.CANCELLED:
            service.api.await_step(first, 1)
            service.api.CancelJob(id=first)
        reached = service.api.await_state(first, ending).step
        assert list(service.api.DownloadAdapter(id=first))
        second = submit(service, tiny(), output_dir="out", max_steps=reached + 1)
        finish(service, second)
        service.api.DeleteJob(id=second)
        with pytest.raises(grpc.RpcError, match="another run has since replaced"):
            list(service.api.DownloadAdapter(id=first))


def test_a_lower_save_total_limit_cures_a_job_that_is_over_its_disk_quota(tmp_path, tiny):
    # A checkpoint takes about 0.4 MiB, so there is room for one and not for two.
    flags = ("--local-worker", f"--model-dir={tiny()}", f"--max-job-gib={2**-10}")
    settings = {"output_dir": "out", "lora": {"r": 24}, "max_steps": 6, "save_steps": 1}
    with Service(tmp_path, *flags, workers=0) as service:
        failed = service.api.await_state(submit(service, tiny(), **settings), Job.FAILED)
        assert "Lower save_total_limit" in failed.error
        run = finish(service, submit(service, tiny(), save_total_limit=1, **settings))
    assert run.checkpoints == [6]

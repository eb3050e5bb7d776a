"""No command changes a file that it did not write."""

import shutil
import signal

import pytest
from support.job_service import cohort
from support.training import (
    ONE_PROCESS,
    QUESTIONS,
    Run,
    start_training,
    train,
    write_job,
    write_rows,
)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".log")
    return {path: path.read_bytes() for path in files}


def test_a_run_beside_the_users_files_names_one_and_changes_none(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), output_dir=".", eval={"path": "eval.jsonl"})
    write_rows(tmp_path / "eval.jsonl", [{"prompt": "Held out"}])
    before = contents(tmp_path)
    assert "eval.jsonl" in train(job, *ONE_PROCESS, code=2).log
    assert "job.yaml" in train(job, *ONE_PROCESS, "--set=eval=null", code=2).log
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "report.html", "adapter/README.md", "checkpoints/step-1/model.bin"]
)
def test_what_another_tool_wrote_is_kept(tmp_path, tiny, name):
    file = tmp_path / "out" / name
    file.parent.mkdir(parents=True)
    file.write_text('{"step": 1}\n')
    assert name.split("/")[0] in train(write_job(tmp_path, tiny()), *ONE_PROCESS, code=2).log
    assert contents(tmp_path / "out") == {file: b'{"step": 1}\n'}


def test_what_the_user_adds_to_a_run_is_kept(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), save_steps=1, save_total_limit=1)
    run = train(job, *ONE_PROCESS)
    write_rows(run.folder / "eval.jsonl", QUESTIONS)
    (run.checkpoint(2) / "notes.txt").write_text("a good one")
    with (run.folder / "job.yaml").open("a") as file:
        file.write("# mine\n")
    mine = [run.folder / "eval.jsonl", run.folder / "job.yaml", run.checkpoint(2) / "notes.txt"]
    before = [path.read_bytes() for path in mine]
    assert train(job, *ONE_PROCESS, "--set=max_steps=4").checkpoints == [2, 4]
    assert [path.read_bytes() for path in mine] == before


def test_a_copy_without_hidden_files_resumes(tmp_path, tiny):
    job = write_job(tmp_path, tiny())
    first = train(job, *ONE_PROCESS)
    shutil.copytree(first.folder, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    train(job, *ONE_PROCESS, "--set=max_steps=3", f"--set=output_dir={tmp_path / 'copy'}")
    assert [line["step"] for line in Run(tmp_path / "copy").metrics] == [1, 2, 3]


def test_a_job_whose_folder_is_taken_over_stops(tmp_path, tiny):
    out = tmp_path / "out"
    first = write_job(tmp_path / "first", tiny(), output_dir=out, max_steps=300)
    with start_training(first, *ONE_PROCESS) as process:
        process.wait_for("step +1/")
        process.popen.send_signal(signal.SIGSTOP)
        shutil.rmtree(out)
        train(write_job(tmp_path, tiny(), seed=5), *ONE_PROCESS)
        before = contents(out)
        process.popen.send_signal(signal.SIGCONT)
        assert "removed or replaced" in process.wait(1)
    assert contents(out) == before


def test_other_commands_keep_the_users_files(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), eval={"path": "rows.jsonl"}).rename(tmp_path / "mine.yaml")
    before = contents(tmp_path)
    for command in (
        ["eval", job, "--device=cpu", "--completions", tmp_path / "rows.jsonl"],
        ["bench", "math", "--device=cpu", "--keep", tmp_path],
    ):
        assert "rows.jsonl exists" in cohort(*command, code=2).stderr
    assert before.items() <= contents(tmp_path).items()

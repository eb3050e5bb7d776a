"""`cohort score`, the Python rewards that it starts, and the examples."""

import json
import re
import subprocess
import venv

import pytest
from support.paths import COHORT, ROOT
from support.reward_servers import (
    GrpcServer,
    ServerProcess,
    is_running,
    python_environment,
    wait_until,
)
from tokenizers import Tokenizer

UNRULY = ROOT / "tests/python/unruly.py"
EXAMPLE = ROOT / "examples/rewards"


def test_text_without_ids_is_tokenized_and_cut_off_ids_are_noticed(write_job, score, model):
    end = json.loads((model / "config.json").read_text())["eos_token_id"][0]
    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode("The total").ids
    saved = [{"row": 0, "completion": "The total"}]
    saved += [{"row": 0, "text": "", "completion_ids": [9, 9, last]} for last in (9, end)]
    with GrpcServer(lambda texts: [0] * len(texts)) as server:
        score(write_job([{"grpc": server.address}], max_completion_length=3), saved)
    sent = server.requests[0].completions
    assert sent[0].token_ids == [*ids, end]
    assert [one.truncated for one in sent] == [False, True, False]


def test_without_the_model_only_rewards_that_need_its_tokenizer_are_refused(write_job, score):
    job = write_job([{"builtin": "exact_match"}], model="./absent")
    result = score(job, ["1", "2"])
    assert result.rewards == [1, 0]
    assert "without the model's tokenizer" in result.stderr
    job = write_job([{"builtin": "length_penalty"}], model="./absent")
    assert "length_penalty needs the tokenizer" in score(job, ["1"], code=2).stderr


def test_eval_takes_the_held_out_rows(write_job, score, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"prompt": "Hi", "answer": "2"}\n')
    job = write_job([{"builtin": "exact_match"}], eval={"path": "test.jsonl"})
    assert score(job, ["1", "2"], "--eval").rewards == [0, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"text": "a"}, '"row" must be'),
        ({"row": 1, "text": "a"}, "from 0 to 0"),
        ({"row": 0, "text": 5}, '"text" must hold'),
        ({"row": 0, "text": "a", "completion_ids": [1.5]}, '"completion_ids" must be'),
        ({"row": 0, "text": "a", "truncated": "no"}, '"truncated" must be'),
    ],
)
def test_a_wrong_line_is_named_before_anything_is_scored(write_job, score, line, message):
    result = score(write_job([{"builtin": "exact_match"}]), ["1", line], code=2)
    assert "saved.jsonl row 1 (line 2)" in result.stderr
    assert message in result.stderr
    assert result.lines == []


def test_a_python_reward_loses_only_its_bad_sample_and_leaves_no_process(write_job, score):
    job = write_job([{"python": f"{UNRULY}:reward"}], num_generations=16)
    result = score(job, ["pid", "print", "throw", *map(str, range(3, 16))], code=1)
    assert result.rewards[1:] == [-1, None, *range(3, 16)]
    assert result.stderr.count("Traceback") == 1
    assert "KeyError at unruly.py line 17" in result.lines[2]["errors"]["reward"]
    assert not is_running(int(result.rewards[0]))


def test_a_python_reward_ends_with_a_killed_command(write_job, tmp_path):
    (room := tmp_path / "room").mkdir()
    (saved := tmp_path / "saved.jsonl").write_text(json.dumps({"row": 0, "text": f"meet {room}"}))
    command = [COHORT, "score", write_job([{"python": f"{UNRULY}:reward"}]), saved]
    with subprocess.Popen(command, env=python_environment()) as process:
        try:
            wait_until(lambda: any(room.iterdir()))
        finally:
            process.kill()
    wait_until(lambda: not is_running(next(room.iterdir()).name))


def test_a_python_without_the_package_gets_the_install_command(write_job, score, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    python = tmp_path / "bare/bin/python"
    job = write_job([{"python": f"{UNRULY}:reward"}])
    result = score(job, ["1"], "--python", python, code=2, PYTHONPATH="")
    assert re.search(rf"{python} -m pip install \S+/python$", result.stderr)
    result = score(job, ["1"], code=2, COHORT_PYTHON=str(tmp_path / "absent"))
    assert "--python or COHORT_PYTHON" in result.stderr


def test_the_package_of_another_release_is_refused(write_job, score, tmp_path):
    """What release 0.2.0 says when it is ready."""
    said = '{"port": 1, "needs": [], "takes_images": false, "needs_images": false, "code": ""}'
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho 'cohort-reward-ready {said}'\n")
    python.chmod(0o755)
    result = score(write_job([{"python": f"{UNRULY}:reward"}]), ["1"], "--python", python, code=2)
    assert "the Cohort package of another release" in result.stderr


def test_a_reward_that_cannot_be_imported_is_wrong_input(write_job, score, tmp_path):
    (tmp_path / "mine.py").write_text("import absent_package\n")
    result = score(write_job([{"python": "mine.py:reward"}]), ["1"], code=2)
    assert "No module named 'absent_package'" in result.stderr.splitlines()[-1]


def test_the_manuals_first_reward_prints_what_the_manual_shows(model):
    command = [COHORT, "score", EXAMPLE / "job.yaml", EXAMPLE / "completions.jsonl"]
    table = subprocess.check_output(
        [*command, f"--set=model={model}"], env=python_environment(), text=True, timeout=300
    )
    assert [float(line.split()[2]) for line in table.splitlines()[1:4]] == [1, 0.5, 1]
    manual = (ROOT / "docs/rewards.md").read_text()
    assert table in manual
    assert (EXAMPLE / "rewards.py").read_text() in manual


def test_the_example_grpc_server(model, score, tmp_path):
    saved = map(json.loads, (EXAMPLE / "completions.jsonl").read_text().splitlines())
    with ServerProcess(tmp_path, EXAMPLE / "grpc_server.py") as server:
        flags = [f"--set=model={model}", f"--set=rewards=[{{grpc: '{server.address}'}}]"]
        assert score(EXAMPLE / "job.yaml", saved, *flags).rewards == [1, 0, 1]

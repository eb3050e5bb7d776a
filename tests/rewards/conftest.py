import json
import subprocess

import pytest
from support.paths import COHORT
from support.reward_servers import python_environment
from support.training import write_rows


@pytest.fixture(scope="session")
def model(tiny):
    return tiny()


@pytest.fixture
def write_job(tmp_path, model):
    def write(rewards, rows=({"prompt": "Count: ", "answer": "1"},), **settings):
        write_rows(tmp_path / "train.jsonl", rows)
        job = {"model": str(model), "dataset": {"path": "train.jsonl"}, "rewards": rewards}
        (tmp_path / "job.yaml").write_text(json.dumps(job | settings))
        return tmp_path / "job.yaml"

    return write


@pytest.fixture
def score(tmp_path):
    """Runs `cohort score --json`. A completion is a line, or a text for row 0."""

    def run(job, completions, *flags, code=0, **variables):
        lines = [one if isinstance(one, dict) else {"row": 0, "text": one} for one in completions]
        file = tmp_path / "saved.jsonl"
        write_rows(file, lines)
        result = subprocess.run(
            [COHORT, "score", job, file, "--json", *flags],
            env=python_environment(**variables),
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == code, result.stderr
        result.lines = [json.loads(line) for line in result.stdout.splitlines()]
        result.rewards = [line["reward"] for line in result.lines]
        return result

    return run

import json
import subprocess

import pytest
from support.paths import COHORT
from support.reward_servers import python_environment


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from support.tiny_models import tiny_model

    return tiny_model("qwen3", tmp_path_factory.mktemp("model"))


@pytest.fixture
def write_job(tmp_path, model):
    def write(rewards, rows=({"prompt": "Count: ", "answer": "1"},), **settings):
        (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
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
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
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

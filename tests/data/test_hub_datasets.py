"""Datasets by their hub id, against a mock hub and against huggingface_hub."""

import gzip
import io
import json
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from support.job_service import cohort
from support.mock_hub import MockHub
from support.paths import ROOT
from support.training import ONE_PROCESS, Run, Service, train, write_job

ID = "openai/gsm8k"
CARD = b"""---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: socratic
  data_files: [{split: train, path: socratic/train-*}]
---
"""
MAIN = {"path": ID, "name": "main", "prompt_template": "Q: {{ question }}"}


def parquet(*numbers):
    rows = [{"question": f"What is {n} - 1?", "answer": f"Less.\n#### {n - 1}"} for n in numbers]
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


TRAIN = {f"main/train-0000{n}-of-00003.parquet": parquet(2 * n, 2 * n + 1) for n in range(3)}
FILES = {"README.md": CARD, "socratic/train-00000-of-00001.parquet": parquet(70)}
FILES |= {"main/test-00000-of-00001.parquet": parquet(50), **TRAIN}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub(f"datasets/{ID}")
    server.publish(FILES)
    server.use(monkeypatch, tmp_path / "home")
    yield server
    server.close()


@pytest.fixture
def check(tmp_path, tiny):
    def run(dataset=MAIN, code=0, **settings):
        job = write_job(tmp_path, tiny(), dataset=dataset, **settings)
        result = cohort("check", job, "--json", "--gpus=0", code=code)
        return result.stderr if code else json.loads(result.stdout)

    return run


def test_only_the_chosen_files_come_through_pages_and_a_rate_limit(hub, check):
    hub.page_size, hub.limit_next_page = 2, True
    assert check()["rows"] == 6
    assert sorted(hub.downloads()) == sorted(TRAIN)
    assert not hub.limit_next_page
    api = huggingface_hub.HfApi(endpoint=hub.endpoint)
    assert sorted(api.list_repo_files(ID, repo_type="dataset")) == sorted(FILES)


def test_huggingface_hub_finds_the_files_in_its_cache(hub, check, tmp_path):
    check()
    hub.close()
    where = {"repo_type": "dataset", "cache_dir": tmp_path / "home/hub", "local_files_only": True}
    for name, content in TRAIN.items():
        assert Path(huggingface_hub.hf_hub_download(ID, name, **where)).read_bytes() == content
    assert not huggingface_hub.scan_cache_dir(where["cache_dir"]).warnings


def test_what_huggingface_hub_has_downloaded_is_not_downloaded_again(hub, check, tmp_path):
    where = {"repo_type": "dataset", "cache_dir": tmp_path / "home/hub", "endpoint": hub.endpoint}
    for name in TRAIN:
        huggingface_hub.hf_hub_download(ID, name, **where)
    hub.requests.clear()
    assert check()["rows"] == 6
    assert hub.downloads() == []


def test_the_cache_serves_without_the_hub(hub, check, monkeypatch):
    check()
    hub.outage = 1000
    assert check()["rows"] == 6
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert check()["rows"] == 6
    assert "HF_HUB_OFFLINE" in check(MAIN | {"name": "socratic"}, code=2)
    assert hub.requests == []


def test_a_run_stays_at_its_commit(hub, tmp_path, tiny):
    first = hub.refs["main"]
    settings = {"dataset": MAIN, "eval": {"split": "test"}}
    run = train(write_job(tmp_path, tiny(), max_steps=1, **settings), *ONE_PROCESS)
    hub.publish(FILES | {name: parquet(9) for name in FILES if name != "README.md"})
    run = train(write_job(tmp_path, tiny(), max_steps=2, **settings), *ONE_PROCESS)
    saved = yaml.safe_load((run.folder / "job.yaml").read_text())
    assert saved["dataset"]["revision"] == saved["eval"]["revision"] == first
    assert {line["row"] for line in run.completions()} == set(range(6))
    assert run.evaluations[-1]["rows"] == 1


def test_without_a_card_files_are_chosen_by_their_names(hub, check):
    rows = gzip.compress(b'{"prompt": "a"}\n{"prompt": "b"}\n')
    hub.publish({"data/train.jsonl.gz": rows, "data/test.jsonl": b'{"prompt": "c"}'}, ref="plain")
    report = check({"path": ID, "revision": "plain"}, eval={"path": ID})
    assert (report["rows"], report["eval"]["rows"]) == (2, 1)


@pytest.mark.parametrize(
    ("change", "held_out", "words"),
    [
        ({"name": None}, None, "the configurations main, socratic. Set dataset.name"),
        ({"split": "dev"}, None, "the splits test, train. Set dataset.split"),
        ({"revision": "v9"}, None, "v9"),
        ({"path": "openai/gsm9k"}, None, "openai/gsm9k"),
        ({"name": "socratic"}, {"path": ID}, "has no held-out split"),
        ({"path": "rows.jsonl"}, None, "dataset.name"),
    ],
)
def test_a_wrong_choice_is_named(hub, check, change, held_out, words):
    dataset = {key: value for key, value in (MAIN | change).items() if value}
    assert words in check(dataset, eval=held_out, code=2)


def test_a_local_folder_wins_over_the_hub(hub, check, tmp_path):
    (tmp_path / ID).mkdir(parents=True)
    (tmp_path / ID / "train.jsonl").write_text('{"prompt": "a"}')
    assert check({"path": ID})["rows"] == 1
    assert hub.requests == []


@pytest.mark.parametrize("recipe", ["grpo", "dapo", "dr_grpo", "gspo"])
def test_a_recipe_trains(hub, tmp_path, tiny, recipe):
    small = {"model": tiny(), "max_steps": 2, "prompts_per_step": 2, "output_dir": tmp_path / "out"}
    flags = [f"--set={name}={value}" for name, value in small.items()]
    cohort("train", ROOT / f"examples/gsm8k/{recipe}.yaml", "--device=cpu", *ONE_PROCESS, *flags)
    run = Run(tmp_path / "out")
    assert [line["step"] for line in run.metrics] == [1, 2]
    assert 0 <= run.evaluations[-1]["rewards/numeric_answer/mean"] <= 1


def test_a_service_may_forbid_the_hub(hub, tmp_path, tiny):
    job = write_job(tmp_path, tiny(), dataset=MAIN)
    with Service(tmp_path, "--no-hub-models", f"--model-dir={tiny()}", workers=0) as service:
        refusal = cohort("submit", job, "--server", service.address, code=2).stderr
    assert "does not use the hub" in refusal
    assert hub.requests == []

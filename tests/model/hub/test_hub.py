"""Cohort's downloads, against a mock hub and against huggingface_hub."""

import email.utils
import json
import os
import pty
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import huggingface_hub
import pytest
from support.mock_hub import MockHub, etag
from support.paths import BUILD
from support.reward_servers import wait_until

CONFIG = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
WEIGHTS = random.Random(0).randbytes(400_000)
SMALL = {
    "config.json": json.dumps(CONFIG).encode(),
    "tokenizer.json": b'{"model": {}}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "additional_chat_templates/tool_use.jinja": b"",
}
NEEDED = SMALL | {"model.safetensors": WEIGHTS}
NOT_EMPTY = sorted(name for name, content in NEEDED.items() if content)
UNNEEDED = dict.fromkeys(
    ["README.md", "onnx/model.onnx", "pytorch_model.bin", "consolidated.safetensors"], b"x"
)
BLOB = etag("model.safetensors", WEIGHTS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    server.publish(NEEDED | UNNEEDED)
    server.use(monkeypatch, tmp_path)
    yield server
    server.close()


def start(*arguments, stderr=subprocess.PIPE):
    command = [BUILD / "test/hub_probe", *(arguments or ["org/model"])]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True)


def finish(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return Path(output.splitlines()[0])


def find(*arguments):
    return finish(start(*arguments))


def refusal(code, *arguments):
    process = start(*arguments)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == code, errors
    return errors.splitlines()[-1]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def their_download(hub, tmp_path, name, **options):
    return huggingface_hub.hf_hub_download(
        "org/model", name, cache_dir=tmp_path / "hub", endpoint=hub.endpoint, token=False, **options
    )


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    assert contents(find("org/model", "", "config")) == SMALL
    assert contents(find()) == NEEDED
    assert contents(find()) == NEEDED
    assert sorted(hub.downloads()) == NOT_EMPTY


def test_shards_are_those_that_the_index_names(hub):
    shards = {f"model-{i}.safetensors": WEIGHTS[i:] for i in range(6)}
    index = json.dumps({"weight_map": {f"w{i}": name for i, name in enumerate([*shards] * 2)}})
    needed = SMALL | shards | {"model.safetensors.index.json": index.encode()}
    hub.publish(needed | UNNEEDED)
    assert contents(find()) == needed


def test_huggingface_hub_reads_what_cohort_downloaded(hub, tmp_path):
    snapshot = find()
    for name in NEEDED:
        assert their_download(hub, tmp_path, name, local_files_only=True) == str(snapshot / name)
    scan = huggingface_hub.scan_cache_dir(tmp_path / "hub")
    ((revision,),) = [repo.revisions for repo in scan.repos]
    assert (scan.warnings, revision.refs, revision.nb_files) == ([], {"main"}, len(NEEDED))
    assert os.readlink(snapshot / "model.safetensors") == f"../../blobs/{BLOB}"


def test_cohort_reads_what_huggingface_hub_downloaded(hub, tmp_path, monkeypatch):
    for name in NEEDED:
        their_download(hub, tmp_path, name)
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert contents(find()) == NEEDED
    assert hub.requests == []
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert contents(find()) == NEEDED
    assert hub.downloads() == []


def test_cohort_waits_for_a_download_by_huggingface_hub(hub, tmp_path):
    hub.faults = ["stall"]
    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(their_download, hub, tmp_path, "model.safetensors")
        assert hub.stalled.wait(60)
        ours = start()
        assert any("waiting for another download" in line for line in ours.stderr)
        hub.release.set()
        assert finish(ours) == Path(theirs.result()).parent
    assert (
        sum(
            method == "GET" and path.endswith(".safetensors") and "resolve" not in path
            for method, path, _ in hub.requests
        )
        == 1
    )


def test_cohort_holds_the_lock_and_resumes_after_it_is_cancelled(hub, tmp_path):
    hub.faults = ["stall"]
    process = start()
    assert hub.stalled.wait(60)
    with pytest.raises(filelock.Timeout):
        filelock.FileLock(tmp_path / f"hub/.locks/models--org--model/{BLOB}.lock").acquire(0.5)
    part = tmp_path / f"hub/models--org--model/blobs/{BLOB}.incomplete"
    wait_until(lambda: part.exists() and part.stat().st_size > 0)
    process.send_signal(signal.SIGINT)
    assert "CANCELLED" in process.communicate(timeout=30)[1]
    kept = part.stat().st_size
    assert contents(find()) == NEEDED
    assert hub.requests[-1][2]["Range"] == f"bytes={kept}-"


def test_a_lock_whose_holder_does_nothing_is_a_fault(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    with filelock.FileLock(tmp_path / f"hub/.locks/models--org--model/{BLOB}.lock"):
        assert "another process holds" in refusal(1)


def test_processes_that_start_together_download_each_file_once(hub):
    assert len({finish(process) for process in [start() for _ in range(4)]}) == 1
    assert sorted(hub.downloads()) == NOT_EMPTY


@pytest.mark.parametrize(
    "faults", [["cut"] * 6, ["cut", "whole"], ["cut", "corrupt"], ["stall"]], ids=str
)
def test_a_download_survives(faults, hub, monkeypatch):
    if "stall" in faults:
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    hub.outage = 1
    hub.faults = list(faults)
    assert contents(find()) == NEEDED
    assert hub.downloads().count("model.safetensors") == len(faults) + ("whole" not in faults)


def test_wrong_bytes_never_enter_the_cache_and_the_last_whole_snapshot_stays(hub, monkeypatch):
    old = find()
    commit = hub.publish(SMALL | {"model.safetensors": WEIGHTS[1:]})
    hub.faults = ["corrupt"] * 99
    assert "model.safetensors: the bytes received do not have the hash" in refusal(1)
    assert contents(old.parent / commit) == SMALL
    monkeypatch.setenv("HF_HUB_OFFLINE", "yes")
    assert find() == old
    assert "has no whole copy" in refusal(2, "org/model", commit)


def test_the_cache_serves_when_the_hub_is_out_of_reach(hub):
    hub.outage = 99
    assert "HTTP 503" in refusal(1)
    hub.outage = 0
    snapshot = find()
    hub.outage = 99
    assert find() == snapshot
    hub.close()
    assert find() == snapshot


@pytest.mark.parametrize("header", ["seconds", "date", "hub"])
def test_a_rate_limit_is_waited_out_as_the_reply_asks(hub, header):
    hub.limited_until = time.time() + 2
    hub.limit = {
        "seconds": {"Retry-After": 2},
        "date": {"Retry-After": email.utils.formatdate(hub.limited_until + 1, usegmt=True)},
        "hub": {"RateLimit": '"api";r=0;t=2'},
    }[header]
    assert contents(find()) == NEEDED
    assert [path for _, path, _ in hub.requests].count("/api/models/org/model/revision/main") <= 3


def test_a_wait_of_hours_is_refused_at_once(hub):
    hub.limited_until, hub.limit = time.time() + 7200, {"Retry-After": 7200}
    assert "asks for a wait of 2h" in refusal(1)
    assert len(hub.requests) == 1


def test_revisions_are_followed_and_a_known_commit_needs_no_request(hub):
    first = find()
    commit = hub.publish(NEEDED | {"generation_config.json": b"{}"}, ref="refs/pr/1")
    assert find("org/model", "refs/pr/1").name == commit
    assert hub.downloads().count("model.safetensors") == 1
    hub.requests.clear()
    assert find("org/model", first.name) == first
    assert hub.requests == []
    assert "at nope: the hub has no such revision" in refusal(2, "org/model", "nope")


def test_a_renamed_model_is_followed(hub):
    assert contents(find("org/old")) == NEEDED


def test_a_gated_model_needs_the_token_which_only_the_hub_sees(hub, tmp_path):
    hub.token = "made-up"
    assert f"gated. Ask for access at {hub.endpoint}/org/model" in refusal(2)
    (tmp_path / "token").write_text("made-up\n")
    assert contents(find()) == NEEDED
    _, path, headers = hub.requests[-1]
    assert "/resolve/" not in path
    assert "Authorization" not in headers


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (SMALL | UNNEEDED, "it has no model.safetensors"),
        ({"adapter_config.json": b"{}"}, "this is an adapter"),
        (NEEDED | {"config.json": b'{"model_type": "t5"}'}, "'t5' is not supported"),
        (
            SMALL | {"model.safetensors.index.json": b'{"weight_map": {"w": "../x"}}'},
            "no plain file name",
        ),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights_are_downloaded(files, reason, hub):
    hub.publish(files)
    assert reason in refusal(2)
    assert not any(name.endswith(".safetensors") for name in hub.downloads())


def test_folders_and_wrong_names(hub, tmp_path):
    assert find(tmp_path) == tmp_path
    for name in ("./nowhere", "/no/such/folder", "org/model/extra", "org/../x", "a b"):
        assert "neither a folder nor a hub id" in refusal(2, name)
    assert "is no branch, tag or commit" in refusal(2, "org/model", "../x")
    assert hub.requests == []
    assert "has no such model" in refusal(2, "org/other")


def test_a_terminal_gets_a_progress_bar(hub):
    reader, terminal = pty.openpty()
    finish(start(stderr=terminal))
    os.close(terminal)
    assert f"[{'#' * 24}] 100% of 390.6 KiB" in os.read(reader, 1 << 16).decode()
    os.close(reader)


@pytest.mark.parametrize("source", ["HF_TOKEN", "file"])
def test_an_expired_token_keeps_no_public_model_away_and_is_named(
    hub, tmp_path, monkeypatch, source
):
    hub.expired = "stale"
    if source == "file":
        source = str(tmp_path / "token")
        Path(source).write_text(hub.expired)
    else:
        monkeypatch.setenv(source, hub.expired)
    hub.token, hub.private = "fresh", True
    assert f"replace the token in {source}" in refusal(2)
    hub.private = False
    assert f"replace the token in {source}" in refusal(2)
    hub.token = None
    process = start()
    output, errors = process.communicate(timeout=120)
    assert contents(Path(output.splitlines()[0])) == NEEDED
    assert f"does not accept the token in {source}" in errors and hub.expired not in errors


def test_no_token_is_sent_where_the_user_has_turned_that_off(hub, monkeypatch):
    hub.token = "made-up"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" in refusal(2)
    hub.token = None
    assert contents(find()) == NEEDED
    assert not any("Authorization" in headers for _, _, headers in hub.requests)

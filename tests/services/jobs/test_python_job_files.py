"""The Python client has the service read job files."""

from pathlib import Path

import pytest
from cohort import Client, CohortError


def test_a_job_file_is_read_by_its_fields_types(service, tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        "learning_rate: 2e-5\nmax_steps: 1e3\n"
        "seed: 18446744073709551615\nscale_rewards: none\ndelta: None\nbeta:\n"
        "dataset: {path: train.jsonl, system_prompt: no, prompt_column: 0012}\n"
        "shuffle_dataset: no\n"
        "chat_template_kwargs: {enable_thinking: false, level: 2, tag: '2'}\n"
        "rewards: [&first {builtin: exact_match}, {<<: *first, weight: 0.5}]\n"
        "lora: {r: 8, lora_alpha: 16}\n",
        encoding="utf-16",
    )
    with Client(service.address) as client:
        spec = client.validate(file, model=Path("tiny"), lora={"r": 4})
        with pytest.raises(CohortError, match="temperature is -1"):
            client.validate(file, model="tiny", temperature=-1)
    assert (spec["learning_rate"], spec["max_steps"], spec["seed"]) == (2e-5, 1000, 2**64 - 1)
    assert (spec["scale_rewards"], spec["shuffle_dataset"]) == ("none", False)
    assert "delta" not in spec
    assert spec["model"] == str(service.root / "tiny")
    assert (spec["dataset"]["system_prompt"], spec["dataset"]["prompt_column"]) == ("no", "0012")
    assert spec["chat_template_kwargs"] == {"enable_thinking": False, "level": 2, "tag": "2"}
    assert (spec["rewards"][1]["builtin"], spec["rewards"][1]["weight"]) == ("exact_match", 0.5)
    assert (spec["lora"]["r"], spec["lora"]["lora_alpha"]) == (4, 16)


def test_a_wrong_job_is_explained(service, tmp_path):
    file = tmp_path / "job.yaml"
    with Client(service.address) as client:
        for text, message in [
            ("lora: {lora_alhpa: 3}", "lora_alhpa.*lora_alpha"),
            ("seed: 1\nseed: 2", "seed"),
            ("max_steps: many", "max_steps"),
            ("model: [", "job.yaml"),
            ("", "job.yaml"),
            ("#" * (2 << 20), "is over 1.0 MiB"),
        ]:
            file.write_text(text)
            with pytest.raises(ValueError, match=message):
                client.submit(file)
        with pytest.raises(ValueError, match="lora_alhpa is not a setting"):
            client.submit({"lora": {"lora_alhpa": 3}})
        with pytest.raises(ValueError, match="dataset must be a mapping"):
            client.submit({"dataset": "a.jsonl"})

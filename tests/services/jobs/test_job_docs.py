"""The job file's manual says what the program does, and covers what TRL and PEFT have."""

import ast
import json
import re
from importlib.metadata import distribution

import pytest
import yaml
from cohort.v1.job_pb2 import JobSpec
from support.paths import ROOT


def setting_names(message=JobSpec.DESCRIPTOR, prefix=""):
    for field in message.fields:
        if field.message_type and field.name not in ("rewards", "chat_template_kwargs"):
            yield from setting_names(field.message_type, f"{field.name}.")
        else:
            yield prefix + field.name


def dataclass_fields(package, file, name):
    """Reads the source, since importing these packages takes many seconds."""
    source = distribution(package).locate_file(f"{package}/{file}").read_text()
    (found,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == name]
    names = [node.target.id for node in found.body if isinstance(node, ast.AnnAssign)]
    assert len(names) > 15
    return [name for name in names if not name.startswith("_")]


def test_the_manual_has_every_setting_with_its_true_default(service):
    manual = (ROOT / "docs/job-file.md").read_text()
    documented = dict(re.findall(r"^\| `([\w.]+)` \|([^|]*)\|", manual, re.MULTILINE))
    only_on_the_wire = {"environment.token", "environment.tls_certificate"}
    assert sorted(documented) == sorted(set(setting_names()) - only_on_the_wire)
    job = service.job_file(max_steps=None, eval={"path": "train.jsonl"})
    completed = json.loads(service.run("validate", job, "--json").stdout)
    literals = {name: text.strip(" `") for name, text in documented.items() if "`" in text}
    assert len(literals) > 45
    for name, text in literals.items():
        section, _, key = name.rpartition(".")
        value = (completed[section] if section else completed)[key]
        if text[0].isdigit():
            assert float(value) == float(text), name
        else:
            assert value == yaml.safe_load(text), name


@pytest.mark.parametrize("page", ["job-file.md", "from-trl.md", "sft.md", "distillation.md"])
def test_the_pages_job_is_accepted(start_service, tmp_path, page):
    (job,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (tmp_path / "job.yaml").write_text(job)
    service = start_service("--allow-python-rewards")
    (service.root / "test.jsonl").touch()
    service.run("validate", tmp_path / "job.yaml")


def test_every_setting_of_trl_and_peft_is_known_or_refused_with_advice(service):
    trl = dataclass_fields("trl", "trainer/grpo_config.py", "GRPOConfig")
    trl += dataclass_fields("trl", "trainer/sft_config.py", "SFTConfig")
    trl += dataclass_fields("transformers", "training_args.py", "TrainingArguments")
    peft = dataclass_fields("peft", "tuners/lora/config.py", "LoraConfig")
    missing = {*trl, *(f"lora.{name}" for name in peft)} - set(setting_names())
    advised = set()
    # One message lists at most 30 mistakes.
    for start in range(0, len(missing), 30):
        settings = [f"--set={name}=7" for name in sorted(missing)[start : start + 30]]
        errors = service.run("validate", service.job_file(), *settings, code=2).stderr
        advised |= set(re.findall(r"([\w.]+) is a setting of \w+ that Cohort .*\. \w", errors))
    assert advised == missing

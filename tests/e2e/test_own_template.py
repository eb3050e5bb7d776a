"""A job's chat_template, from the file to the exported model."""

import json
import shutil
import subprocess

import pytest
import transformers
from support.answers import CONVERSATIONS, chat
from support.paths import COHORT
from support.training import ONE_PROCESS, train, write_job, write_sft_job

TEMPLATE = (
    "{% for m in messages %}\n« {{ m.role }} »\n{{ m.content }}{{ eos_token }}\n{% endfor %}\n"
    "{% if add_generation_prompt %}\n« assistant »\n{% endif %}\n"
)
QUESTION = chat("Where?")


def cohort(*arguments, code=0):
    done = subprocess.run([COHORT, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + (done.stderr if code else "")


@pytest.fixture(scope="module")
def base(tiny_chat, tmp_path_factory):
    """A model without a template."""
    folder = tmp_path_factory.mktemp("base") / "model"
    return shutil.copytree(tiny_chat(), folder, ignore=shutil.ignore_patterns("*.jinja"))


def prompt_ids(folder, template=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(
        QUESTION, chat_template=template, add_generation_prompt=True
    )["input_ids"]


@pytest.mark.parametrize("has_own", [False, True], ids=["base model", "instruct model"])
def test_it_goes_with_the_adapter_to_grpo_and_to_export(tmp_path, base, tiny_chat, has_own):
    model, file = tiny_chat() if has_own else base, tmp_path / "own.jinja"
    file.write_text(TEMPLATE)
    job = write_sft_job(tmp_path, model, CONVERSATIONS, chat_template="own.jinja")
    run, expected = train(job), prompt_ids(model, TEMPLATE)
    assert (run.folder / "adapter/chat_template.jinja").read_text() == TEMPLATE
    file.write_text(TEMPLATE.replace("«", "<"))
    assert "the chat template has changed" in train(job, "--set=max_steps=3", code=2).log
    file.unlink()

    lora = {"init_from": run.checkpoint(2)}
    grpo = train(
        write_job(tmp_path / "grpo", model, [{"prompt": QUESTION}], lora=lora), *ONE_PROCESS
    )
    assert grpo.completions()[0]["prompt_ids"] == expected
    assert "--chat-template" in cohort("export", grpo.folder, tmp_path / "adapter")
    cohort("export", grpo.folder, tmp_path / "merged", "--merge")
    assert prompt_ids(tmp_path / "adapter") == prompt_ids(tmp_path / "merged") == expected


@pytest.mark.parametrize(
    "content",
    [
        TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        TEMPLATE.encode("utf-16"),
        json.dumps({"eos_token": "x", "chat_template": TEMPLATE}).encode(),
    ],
    ids=["Notepad", "PowerShell", "tokenizer_config.json"],
)
def test_the_file_as_users_save_it(tmp_path, base, content):
    (tmp_path / "own").write_bytes(content)
    job = write_job(tmp_path, base, [{"prompt": QUESTION}], chat_template="own")
    assert json.loads(cohort("check", job, "--show=0", "--json"))["token_ids"] == prompt_ids(
        base, TEMPLATE
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("Be brief.", "is no chat template"),
        ("{% for m in messages %}", "line 1"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, base, content, message):
    if content:
        (tmp_path / "own.jinja").write_text(content)
    error = cohort("check", write_job(tmp_path, base, chat_template="own.jinja"), code=2)
    assert "own.jinja" in error
    assert message in error

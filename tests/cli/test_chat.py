"""`cohort chat` and `cohort serve`, against transformers and through OpenAI's client."""

import base64
import functools
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from PIL import Image
from support.data_driver import noise
from support.job_service import cohort
from support.paths import COHORT
from support.reference import Policy, random_adapter
from support.serving import serving
from support.tiny_models import tiny_model
from support.training import ONE_PROCESS, train, write_job

SYSTEM = "Read the form."
PIXELS = {"min_pixels": 1024, "max_pixels": 4096}
TOKENS = 12


def user(*content):
    parts = [{"type": "text", "text": c} if isinstance(c, str) else c for c in content]
    return {"role": "user", "content": parts}


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_chat):
    folder, model = tmp_path_factory.mktemp("chat"), tiny_chat("qwen3_vl")
    noise(200, 120).save(folder / "form.png")
    settings = {"dataset": {"path": "rows.jsonl", "system_prompt": SYSTEM}, **PIXELS}
    settings["lora"] = {"init_from": random_adapter(model, folder / "start", size=0.5)}
    return train(write_job(folder, model, max_steps=1, **settings), *ONE_PROCESS).folder


@pytest.fixture(scope="module")
def expected(run, tiny_chat):
    """Greedy decoding by transformers and PEFT, with the job's system prompt and pixel limits."""
    policy = Policy(tiny_chat("qwen3_vl"), run / "adapter")
    processor = transformers.AutoProcessor.from_pretrained(tiny_chat("qwen3_vl"), **PIXELS)

    def answer(*messages, images=None):
        chat = [{"role": "system", "content": SYSTEM}, *messages]
        text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        inputs = processor(text=[text], images=images, return_tensors="pt")
        banned = torch.nonzero(policy.banned)[:, 0].tolist()
        ids = policy.model.generate(
            **inputs, do_sample=False, max_new_tokens=TOKENS, suppress_tokens=banned
        )
        return processor.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    return answer


@pytest.fixture(scope="module")
def client(run):
    with serving(run, run.parent) as connected:
        yield connected


@pytest.fixture
def ask(client):
    return functools.partial(
        client.chat.completions.create, model="out", temperature=0, max_tokens=TOKENS
    )


def escaped(text):
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: f"\\u{ord(c[0]):04x}", text)


def test_chat_answers_about_an_image(run, expected):
    image = run.parent / "form.png"
    said = cohort("chat", run, "Total?", "--image", image, f"--max-tokens={TOKENS}", "--device=cpu")
    answer = expected(user({"type": "image"}, "Total?"), images=[Image.open(image)])
    assert answer != expected(user("Total?"))
    assert said.stdout == escaped(answer) + "\n"


def test_chat_remembers_until_it_is_cleared(run, expected):
    command = [COHORT, "chat", run, f"--max-tokens={TOKENS}", "--device=cpu"]
    said = subprocess.check_output(command, input=b"Name?\nWhy?\n/clear\nWhy?\n").decode()
    first = expected(user("Name?"))
    second = expected(user("Name?"), {"role": "assistant", "content": first}, user("Why?"))
    assert said == "".join(escaped(text) + "\n" for text in (first, second, expected(user("Why?"))))


def test_requests_at_once_each_get_their_own_answer(ask, expected):
    chats = [[user(f"What is {n}?" * n)] for n in range(1, 21)]
    with ThreadPoolExecutor(len(chats)) as pool:
        replies = list(pool.map(lambda chat: ask(messages=chat), chats))
    for chat, reply in list(zip(chats, replies, strict=True))[::4]:
        assert reply.choices[0].message.content == expected(*chat)


def test_a_stream_with_an_image_adds_up_to_the_answer(run, ask, expected):
    image = run.parent / "form.png"
    url = "data:image/png;base64," + base64.b64encode(image.read_bytes()).decode()
    messages = [user({"type": "image_url", "image_url": {"url": url}}, "Total?")]
    *chunks, last = ask(messages=messages, stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == expected(user({"type": "image"}, "Total?"), images=[Image.open(image)])
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", TOKENS)


def test_stop_strings_seeds_and_plain_text(client, ask):
    def text(**settings):
        return ask(messages=[user("Name?")], **settings).choices[0].message.content

    whole = text()
    stop = next(c for c in whole[2:] if c.isascii())
    assert text(stop=stop) == whole.split(stop)[0]
    assert text(temperature=1, seed=1) == text(temperature=1, seed=1) != text(temperature=1, seed=2)
    assert [model.id for model in client.models.list()] == ["out"]
    reply = client.completions.create(model="out", prompt="1", max_tokens=3, temperature=0)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, 3)
    with pytest.raises(openai.BadRequestError, match="prompt is empty"):
        client.completions.create(model="out", prompt="")


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"n": 2}, "n is supported only as 1"),
        ({"temperature": -1}, "temperature must be"),
        ({"messages": []}, "messages is missing"),
        ({"messages": [user("word " * 600)]}, "no room in a context of 500"),
    ],
)
def test_a_wrong_request_is_refused_and_the_next_is_served(ask, request_, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask(**{"messages": [user("Hi")]} | request_)
    assert ask(messages=[user("Hi")]).usage.completion_tokens > 0


def test_a_request_reads_no_file_and_needs_the_key(run, client, ask):
    for url in (str(run.parent / "form.png"), (run.parent / "form.png").as_uri()):
        with pytest.raises(openai.BadRequestError):
            ask(messages=[user({"type": "image_url", "image_url": {"url": url}}, "Total?")])
    stranger = client.with_options(api_key="wrong")
    with pytest.raises(openai.AuthenticationError):
        stranger.chat.completions.create(model="out", messages=[user("Hi")])


def test_a_call_of_a_tool_comes_back_as_one(tmp_path, caller):
    look = {"name": "look", "parameters": {"type": "object", "properties": {"x": {}}}}
    request = {"messages": [user("Look.")], "tools": [{"type": "function", "function": look}]}
    with serving(random_adapter(caller(), tmp_path / "adapter"), tmp_path) as client:
        replies = [client.chat.completions.create(model="", seed=n, **request) for n in range(12)]
    calls = [call.function for r in replies for call in r.choices[0].message.tool_calls or []]
    assert calls
    assert all(c.name == "look" and json.loads(c.arguments)["x"] in (1, 2) for c in calls)


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_has_a_model_card_that_the_hub_reads(run, tmp_path, merge):
    from huggingface_hub import ModelCard

    cohort("export", run, tmp_path / "shared", *(["--merge"] if merge else []))
    card = ModelCard.load(tmp_path / "shared/README.md")
    assert card.data.library_name == ("transformers" if merge else "peft")
    assert (card.data.pipeline_tag, card.data.tags[-1]) == ("image-text-to-text", "grpo")
    assert SYSTEM in card.text
    assert "max_pixels: 4096" in card.text
    assert str(run.parent.parent) not in card.content


@pytest.mark.parametrize("change", [{"seed": 1}, {"intermediate_size": 48}], ids=str)
def test_another_base_is_refused_whether_or_not_it_loads(run, tmp_path, change):
    other = tiny_model("qwen3_vl", tmp_path, **change)
    refusal = cohort("chat", run, "Hello", "--device=cpu", "--base", other, code=2).stderr
    assert "another model" in refusal and "differs in its weights or config" in refusal

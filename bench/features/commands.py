"""The commands that do not train, and their like in transformers, PEFT and datasets."""

import concurrent.futures
import contextlib
import http.client
import json
from collections.abc import Callable
from typing import Any

import datasets
import peft
import torch
import transformers
from PIL import Image
from run_job import run, serving

from features import training
from features.feature import Feature, timed
from features.inputs import Inputs

TOKENS = 16
BATCH = 16


def cohort(inputs: Inputs, *arguments: object) -> float:
    return timed(lambda: run(inputs.cohort, *arguments))


def check(inputs: Inputs, rows: int) -> float:
    return cohort(inputs, "check", inputs.job_file(training.many_rows(inputs, rows)))


def tokenize(inputs: Inputs, rows: int) -> float:
    model, path = inputs.model("llama"), inputs.rows(rows, answers=True)["path"]

    def work() -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)

        def encode(prompts: list[Any], answers: list[Any]) -> Any:
            chats = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
            return tokenizer.apply_chat_template(chats)

        dataset = datasets.Dataset.from_json(path, cache_dir=str(inputs.scratch()))
        dataset.map(encode, input_columns=["prompt", "completion"], batched=True)

    return timed(work)


def check_images(inputs: Inputs, count: int) -> float:
    return cohort(inputs, "check", "--decode", inputs.job_file(training.images(inputs, count // 2)))


def decode_images(inputs: Inputs, count: int) -> float:
    paths = [inputs.image(number) for number in range(count)]
    return timed(lambda: [Image.open(path).convert("RGB").size for path in paths])


def chats(inputs: Inputs, count: int) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": inputs.text(seed, 54)}] for seed in range(count)]


def load_generator(inputs: Inputs, at_once: int) -> Callable[[list[Any], int], None]:
    folder = inputs.model("qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=inputs.dtype)
    model = peft.PeftModel.from_pretrained(base, inputs.adapter("qwen3")).merge_and_unload()

    def generate(prompts: list[Any], tokens: int) -> None:
        for first in range(0, len(prompts), at_once):
            batch = tokenizer.apply_chat_template(
                prompts[first : first + at_once],
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
            )
            tokenizer.batch_decode(model.generate(**batch, max_new_tokens=tokens, do_sample=False))

    return generate


def load_and_generate(inputs: Inputs, count: int, tokens: int) -> float:
    prompts = chats(inputs, count)
    return timed(lambda: load_generator(inputs, BATCH)(prompts, tokens))


def evaluate(inputs: Inputs, rows: int) -> float:
    job = training.grpo(inputs, 1) | {"eval": inputs.rows(rows) | {"temperature": 0}}
    return cohort(inputs, "eval", inputs.job_file(job), "--adapter", inputs.adapter("qwen3"))


def chat(inputs: Inputs, tokens: int) -> float:
    flags = [f"--max-tokens={tokens}", f"--dtype={inputs.dtype}", "--device=cpu"]
    return cohort(inputs, "chat", inputs.adapter("qwen3"), inputs.text(0, 54), *flags)


def serve(inputs: Inputs, count: int, clients: int, tokens: int) -> float:
    """Each client keeps its connection, as OpenAI's does."""
    prompts = chats(inputs, count)

    def ask(client: int) -> None:
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            for messages in prompts[client::clients]:
                body = json.dumps({"messages": messages, "max_tokens": tokens, "temperature": 0})
                connection.request("POST", "/v1/chat/completions", body.encode())
                if (reply := json.load(connection.getresponse())).get("error"):
                    raise RuntimeError(reply)

    command = [inputs.cohort, "serve", inputs.adapter("qwen3"), f"--dtype={inputs.dtype}"]
    command += ["--insecure", "--http=127.0.0.1:0", "--device=cpu"]
    with (
        serving(*command, ready=r"at http://(\S+)/v1\n") as address,
        concurrent.futures.ThreadPoolExecutor(clients) as pool,
    ):
        return timed(lambda: list(pool.map(ask, range(clients))))


def generate(inputs: Inputs, count: int, at_once: int, tokens: int) -> float:
    prompts, answer = chats(inputs, count), load_generator(inputs, at_once)
    return timed(lambda: answer(prompts, tokens))


def export(inputs: Inputs, layers: int) -> float:
    adapter = inputs.adapter("qwen2", layers)
    return cohort(inputs, "export", adapter, inputs.scratch(), "--merge", "--dtype=bfloat16")


def merge(inputs: Inputs, layers: int) -> float:
    model, adapter = inputs.model("qwen2", layers), inputs.adapter("qwen2", layers)
    target = inputs.scratch()

    def work() -> None:
        base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(target)
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(target)

    return timed(work)


FEATURES = [
    Feature("check", "`check`, {} rows", 2000, check, "datasets", tokenize),
    Feature("decode", "`check --decode`, {} images", 20, check_images, "Pillow", decode_images),
    Feature(
        "eval",
        "`eval`, {} rows",
        16,
        evaluate,
        "transformers",
        lambda inputs, rows: load_and_generate(inputs, rows, TOKENS),
    ),
    Feature(
        "chat",
        "`chat`, {} tokens",
        50,
        chat,
        "transformers",
        lambda inputs, tokens: load_and_generate(inputs, 1, tokens),
    ),
    Feature(
        "serve",
        f"`serve`, {{}} requests by {BATCH}",
        BATCH,
        lambda inputs, count: serve(inputs, count, BATCH, TOKENS),
        "transformers",
        lambda inputs, count: generate(inputs, count, BATCH, TOKENS),
    ),
    Feature(
        "latency",
        "`serve`, {} first tokens",
        10,
        lambda inputs, count: serve(inputs, count, 1, 1),
        "transformers",
        lambda inputs, count: generate(inputs, count, 1, 1),
    ),
    Feature("export", "`export --merge`, {} layers", 2, export, "PEFT", merge),
]

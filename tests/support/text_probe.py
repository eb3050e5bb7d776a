"""Asks Cohort's tokenizer and chat template, and finds the published ones to compare with."""

import functools
import json
import subprocess

import pytest

from support.paths import BUILD, shared

AWKWARD_TEXTS = [
    "",
    " ",
    "  two  spaces   and trailing   ",
    "\n\n\r\n \t\n  x\r\ry \n",
    "It's I'LL we'Re THEY'VE don’t 'ſ 'tis",
    "1 22 333 4444 55555 3.14 1,000,000 ²³½ ٣٤٥ Ⅻ ①",
    "cafe\u0301 café A\u030a \u212b \u1e9b\u0323 q\u0323\u0307 q\u0307\u0323 \u0344 \u0958 \ufb01",
    "\u1112\u1161\u11ab \u1100\u1161\u11a7 한국어 日本語のテキスト 中文，标点。",
    "👩‍👩‍👧‍👦 🏳️‍🌈 🇩🇪 👍🏽 \U0001fae8 \U0010ffff",
    "مرحبا بالعالم שָׁלוֹם नमस्ते ภาษาไทย",
    "a\x00b\x04\x1c\x1f\x7f\x85\xa0\xad c\u180e d \u180e\u180e "
    "e\u200b\u2028\u2029\u3000\ufeff\ufffd",
    "Z\u0351\u036b\u0343a\u0336\u0321\u0315l\u0334\u0349go",
    "<|im_start|>user\n<|im_end|><|im_end <|endoftext|><think> </think><|<|eot_id|>|>",
    "<bos><start_of_turn> ▁▁ x▁y <0x41><unk> Ġ Ċ",
    "def f(x):\n\treturn {'a': [x]}  # ...!!!???\n\n\n    pass",
]


def ask(folder, requests):
    """Returns an answer for each request. A refusal is a dictionary with the key "error"."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.check_output([BUILD / "test/text_probe", folder], input=lines.encode())
    return [json.loads(line) for line in output.splitlines()]


@functools.cache
def published(name):
    """Returns the folder of a published tokenizer, or skips the test."""
    if name != "SmolLM2":
        return shared(f"models/{name}")
    import huggingface_hub

    try:
        return huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"]
        )
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


def gsm8k():
    files = [shared(f"data/gsm8k/{split}.jsonl") for split in ("train", "test")]
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]

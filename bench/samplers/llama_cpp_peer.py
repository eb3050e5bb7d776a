"""llama.cpp's server, which computes a prompt once for all its samples."""

import json
from contextlib import AbstractContextManager
from pathlib import Path

import gguf
import safetensors.torch
import tokenizers
import torch
from run_job import post, serving

from samplers import Answer, Prompts, Rollout

TYPES = {"float32": "f32", "bfloat16": "bf16"}


def convert(model: Path, dtype: str, target: Path) -> None:
    """For SmolLM2. llama.cpp's packages lack its converter, so this calls the library under it."""
    config = json.loads((model / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((model / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    added = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([kinds.CONTROL if i in added else kinds.NORMAL for i in range(len(ids))])
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in safetensors.torch.load_file(model / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves.
            weight = weight.view(count, 2, -1, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        name = names.get_name(name, try_suffixes=[".weight"])
        if dtype == "float32" or weight.ndim == 1:  # It takes norms only in float32.
            writer.add_tensor(name, weight.float().numpy())
        else:
            bits = weight.bfloat16().view(torch.int16).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def settings(dtype: str) -> list[tuple[str, list[str]]]:
    """The types and flags that may be the fastest.

    Flash attention would round a float32 cache to float16. Without it, a cache that the samples
    share is slow, since each attends to all of it. In some builds bfloat16 is the slower type, so
    float32 may stand in for it.
    """
    exact = ("float32", ["--flash-attn", "off", "--no-kv-unified"])
    shared = (dtype, ["--flash-attn", "on", "--kv-unified"])
    return [exact] if dtype == "float32" else [shared, exact]


def partial_characters(model: Path) -> list[int]:
    """The ids that are not whole UTF-8. The server fails on a sample with a stray one."""
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    return [token for token, text in enumerate(texts) if "\ufffd" in text]


class Server:
    def __init__(
        self, program: Path, model: Path, dtype: str, threads: int, flags: list[str]
    ) -> None:
        self.name = " ".join(["llama.cpp", dtype, *flags])
        self._command = [program, "--model", model, "--threads", threads, *flags]
        self._command += ["--cache-type-k", TYPES[dtype], "--cache-type-v", TYPES[dtype]]
        self._command += ["--host", "127.0.0.1", "--port", 0, "--offline", "--cache-ram", 0]
        self._command += ["--no-warmup", "--fit", "off"]

    def _started(self, *flags: object) -> AbstractContextManager[str]:
        return serving(*self._command, *flags, ready=r"server is listening on (http\S+)\n")

    def time_rollout(self, rollout: Rollout, banned: list[int]) -> float:
        first, *timed = rollout.steps
        slots = len(first) * rollout.samples
        context = slots * (len(first[0]) + rollout.tokens + 1)
        request = {
            "n_cmpl": rollout.samples,
            "n_predict": rollout.tokens,
            "ignore_eos": True,
            "samplers": ["temperature"],
            "temperature": 1.0,
            "logit_bias": [[token, False] for token in banned],
            "return_tokens": True,
        }
        with self._started("--parallel", slots, "--ctx-size", context) as url:

            def sample(prompts: Prompts) -> list[list[int]]:
                replies = post(f"{url}/completion", request | {"prompt": prompts})
                return [reply["tokens"] for reply in replies]

            # It compiles nothing for a shape, so one prompt is enough of a warm-up.
            return rollout._replace(steps=[first[:1], *timed]).median_seconds(sample)

    def chat(self, message: str, tokens: int, times: int) -> list[Answer]:
        request = {"messages": [{"role": "user", "content": message}], "max_tokens": tokens}
        request |= {"samplers": ["top_k"], "top_k": 1}
        with self._started("--parallel", 1, "--ctx-size", 1024) as url:
            replies = [post(f"{url}/v1/chat/completions", request) for _ in range(times)]
        return [
            Answer(
                reply["choices"][0]["message"]["content"],
                (reply["timings"]["predicted_n"] - 1) / reply["timings"]["predicted_ms"] * 1000,
            )
            for reply in replies
        ]

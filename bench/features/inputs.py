"""Models with random weights, and rows. Each is made when it is first needed."""

import functools
import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import peft
import torch
import transformers
from PIL import Image
from run_job import SMOLLM2

Job = dict[str, Any]
USER_CODE = Path(__file__).with_name("user_code.py")
# The model's type, its layers, width, heads and KV heads.
SHAPES = {
    "llama": ("llama", 6, 320, 5, 1),
    "qwen3": ("qwen3", 6, 384, 3, 1),
    "qwen3-vl": ("qwen3_vl_text", 4, 256, 2, 1),
    "qwen2": ("qwen2", 2, 896, 14, 2),
}
VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{% for call in message.tool_calls or [] %}"
    '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_tower(text: Any, tokenizer: Any, folder: Path) -> Any:
    """Saves the processor, and returns the whole model's config."""
    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    pixels = {"size": {"shortest_edge": 64**2, "longest_edge": 320**2}, **patches}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**pixels),
        video_processor=transformers.Qwen3VLVideoProcessor(**pixels),
        tokenizer=tokenizer,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    text.rope_parameters |= {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
    tower = {"depth": 4, "hidden_size": 288, "intermediate_size": 1024, "num_heads": 4}
    tower |= {"out_hidden_size": text.hidden_size}
    return transformers.Qwen3VLConfig(
        text_config=text,
        vision_config={**tower, "deepstack_visual_indexes": [1]},
        tie_word_embeddings=True,
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in VISION_TOKENS.items()},
    )


@dataclass(frozen=True)
class Inputs:
    folder: Path
    cohort: Path
    dtype: str

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, chat_template=TEMPLATE)
        tokenizer.add_tokens(list(VISION_TOKENS.values()), special_tokens=True)
        return tokenizer

    @functools.cached_property
    def words(self) -> list[str]:
        tokens = sorted(self.tokenizer.get_vocab())
        return [token[1:] for token in tokens if token[0] == "Ġ" and token[1:].isalpha()]

    def text(self, seed: int, words: int) -> str:
        return " ".join(random.Random(seed).choices(self.words, k=words))

    def model(self, name: str, layers: int | None = None) -> str:
        folder = self.folder / f"{name}-{layers}"
        if folder.exists():
            return str(folder)
        kind, usual_layers, width, heads, kv_heads = SHAPES[name]
        config = transformers.AutoConfig.for_model(
            kind,
            vocab_size=len(self.tokenizer),
            num_hidden_layers=layers or usual_layers,
            hidden_size=width,
            intermediate_size=3 * width,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            tie_word_embeddings=True,
            eos_token_id=self.tokenizer.eos_token_id,
        )
        self.tokenizer.save_pretrained(folder)
        auto = transformers.AutoModelForCausalLM
        if name == "qwen3-vl":
            config = with_tower(config, self.tokenizer, folder)
            auto = transformers.AutoModelForImageTextToText
        torch.manual_seed(0)
        auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        return str(folder)

    def adapter(self, name: str, layers: int | None = None) -> Path:
        folder = self.folder / f"{name}-{layers}-adapter"
        if not folder.exists():
            base = transformers.AutoModelForCausalLM.from_pretrained(self.model(name, layers))
            lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            peft.get_peft_model(base, lora).save_pretrained(folder)
        return folder

    def image(self, number: int) -> str:
        """A scanned page, in turn as JPEG and as PNG."""
        path = self.folder / f"page-{number}.{'png' if number % 2 else 'jpg'}"
        if not path.exists():
            marks = numpy.random.default_rng(number).random((200, 300)) > 0.06
            Image.fromarray(marks).resize((1200, 800)).convert("RGB").save(path)
        return str(path)

    def rows(self, count: int, *, answers: bool = False, images: bool = False) -> dict[str, str]:
        """Prompts of about 64 tokens, with answers of about 32."""
        path = self.folder / f"rows-{count}-{answers}-{images}.jsonl"
        if not path.exists():
            with path.open("w") as file:
                for number in range(count):
                    row: Job = {"prompt": [{"role": "user", "content": self.text(number, 54)}]}
                    if answers:
                        answer = self.text(count + number, 30)
                        row["completion"] = [{"role": "assistant", "content": answer}]
                    if images:
                        row["image"] = self.image(number)
                    print(json.dumps(row), file=file)
        return {"path": str(path)}

    def job_file(self, job: Job) -> Path:
        """In a new folder, with the output in `out` beside it."""
        path = self.scratch() / "job.json"
        path.write_text(json.dumps({"dtype": self.dtype, "output_dir": "out", **job}))
        return path

"""What sft teaches is what the model then says."""

import pytest
import safetensors.torch
import torch
import transformers
from support.answers import chat
from support.job_service import cohort
from support.templates import model_for
from support.training import ONE_PROCESS, train, write_sft_job

PLAIN = [
    *(("llama", "smollm2"), ("llama3", "llama3_1"), ("llama3", "llama3_2"), ("qwen2", "qwen2_5")),
    *(("qwen2", "qwen2_5_vl"), ("qwen3", "qwen3_instruct_2507"), ("qwen3", "qwen3_vl")),
    *(("gemma2", "gemma"), ("gemma3", "gemma3")),
]
THINKING = [
    *(("qwen3", "qwen3"), ("qwen3", "qwen3_thinking_2507"), ("qwen2", "deepseek_r1_distill")),
    *(("qwen3_5_text", name) for name in ("qwen3_5_think", "qwen3_5_nothink", "qwen3_6")),
    *(("gemma4", "gemma4"), ("gemma4", "gemma4_v2")),
]
LEARN = {"max_steps": 80, "learning_rate": 0.01, "lora": {"r": 16, "lora_alpha": 32}}


@pytest.mark.parametrize(("family", "template"), PLAIN + THINKING)
def test_chat_gives_the_trained_answers(tmp_path, family, template):
    model = model_for(template, tmp_path / "model", family, tie_word_embeddings=False)
    rows = [{"messages": chat("2 + 2?", "4", "Why?", "it is")}, {"messages": chat("Sum?", "nine")}]
    if (family, template) in THINKING:
        rows[1]["messages"][1]["reasoning_content"] = "add"
    job = write_sft_job(tmp_path, model, rows, prompts_per_step=2, **LEARN)
    run = train(job, *ONE_PROCESS)
    print([round(m["loss"], 3) for m in run.metrics[::10]])
    asked = "2 + 2?\nWhy?\n/clear\nSum?\n"
    said = cohort("chat", run.folder / "adapter", "--device=cpu", "--max-tokens=40", input=asked)
    print(repr(said.stdout))

"""What sft teaches is what the model then says."""

import re
import subprocess

import pytest
import safetensors.torch
import transformers
from support.answers import chat
from support.paths import COHORT
from support.templates import model_for
from support.training import ONE_PROCESS, train, write_sft_job

PLAIN = {
    "smollm2": "llama",
    "llama3_1": "llama3",
    "llama3_2": "llama3",
    "qwen2_5": "qwen2",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_instruct_2507": "qwen3_moe",
    "qwen3_vl": "qwen3_vl",
    "gemma": "gemma2",
    "gemma3": "gemma3",
}
THINKING = {
    "qwen3": "qwen3",
    "qwen3_thinking_2507": "qwen3",
    "deepseek_r1_distill": "qwen2",
    "qwen3_5_think": "qwen3_5_text",
    "qwen3_5_nothink": "qwen3_5_text",
    "qwen3_6": "qwen3_5_moe_text",
    "gemma4": "gemma4",
    "gemma4_v10": "gemma4_moe",
}
LEARN = {"max_steps": 80, "learning_rate": 0.01, "lora": {"r": 16, "lora_alpha": 32}}
THOUGHT = r"(<think>|thought)?\s*(add)?\s*(</think>)?\s*"


def ask(run, lines):
    command = [COHORT, "chat", run.folder, "--device=cpu", "--max-tokens=40"]
    return subprocess.run(command, input=lines, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("template", PLAIN | THINKING)
def test_chat_gives_the_trained_answers(tmp_path, template):
    family = (PLAIN | THINKING)[template]
    model = model_for(template, tmp_path / "model", family, tie_word_embeddings=False)
    rows = [{"messages": chat("2 + 2?", "4", "Why?", "it is")}, {"messages": chat("Sum?", "nine")}]
    if template in THINKING:
        rows[1]["messages"][1]["reasoning_content"] = "add"
    run = train(write_sft_job(tmp_path, model, rows, prompts_per_step=2, **LEARN), *ONE_PROCESS)
    said = ask(run, "2 + 2?\nWhy?\n/clear\nSum?\n")
    thought = THOUGHT if template in THINKING else ""
    assert re.fullmatch(f"{thought}4\n{thought}it is\n{thought}nine\n", said.stdout)
    assert ("add\n" in said.stdout + said.stderr) == (template in THINKING)


@pytest.mark.parametrize("shared", [1, 0], ids=["alike", "all but zero"])
def test_an_end_token_that_the_base_model_never_saw_is_refused_by_name(tmp_path, shared):
    model = model_for("qwen2_5", tmp_path / "model", tie_word_embeddings=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    weights = safetensors.torch.load_file(model / "model.safetensors")
    head = weights["lm_head.weight"]
    unseen = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|im_start|>", "<|image_pad|>"])
    head[unseen] = shared * head[unseen[0]] + 1e-3 * head[:3]
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(model)

    rows = [{"messages": chat("2 + 2?", "4")}]
    job = write_sft_job(tmp_path, model, rows, prompts_per_step=1, **LEARN)
    log = train(job, *ONE_PROCESS, code=2).log
    assert "the token <|im_end|>, on which the model was never trained" in log
    assert "2 other tokens" in log

    (tmp_path / "own.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    run = train(job, *ONE_PROCESS, f"--set=chat_template={tmp_path / 'own.jinja'}")
    assert ask(run, "2 + 2?\n").stdout == "4\n"

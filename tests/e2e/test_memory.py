"""Memory that must not follow the length of a completion."""

import re
from pathlib import Path

from support.tiny_models import tiny_model
from support.training import ONE_PROCESS, start_training, write_job

VOCABULARY = 65_536


def peak_bytes_in_first_step(folder, model, length):
    settings = {"benchmark": {"completion_lengths": [1, length]}, "max_completion_length": length}
    job = write_job(folder, model, max_steps=99, prompts_per_step=1, num_generations=2, **settings)
    with start_training(job, *ONE_PROCESS) as process:
        process.wait_for(r"step +1/")
        status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def test_the_loss_never_holds_all_the_logits(tmp_path):
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = tiny_model("qwen3", tmp_path / "model", vocab_size=VOCABULARY, **small)
    short, long = (peak_bytes_in_first_step(tmp_path / str(n), model, n) for n in (512, 4096))
    more_logits = (4096 - 512) * VOCABULARY * 4
    assert long - short < more_logits / 8

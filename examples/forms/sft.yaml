# A short warm start for a tiny random vision model, which never answers with a letter by itself.
method: sft
model: ../../runs/forms/model
dataset: {path: ../../runs/forms/train.jsonl, completion_column: answer}
eval: {path: ../../runs/forms/test.jsonl, every_steps: 0, temperature: 0}
# Under sft, rewards only score the held-out rows.
rewards:
  - {builtin: exact_match, column: answer}
max_pixels: 6400 # 96x64, or six tokens.
max_completion_length: 2
prompts_per_step: 8
max_steps: 25
learning_rate: 1e-3
output_dir: ../../runs/forms/warm-start

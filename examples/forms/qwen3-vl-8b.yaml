# Teaches Qwen3-VL-8B to copy a form's fields into JSON, on four GPUs. See README.md.
model: Qwen/Qwen3-VL-8B-Instruct
dataset: {path: ../../runs/forms/train.jsonl, prompt_column: fields_prompt}
eval: {path: ../../runs/forms/test.jsonl, every_steps: 50, temperature: 0}
rewards:
  - {builtin: edit_similarity, column: fields}
lora: {r: 16, lora_alpha: 32}
# A 1200x800 form stays at its size, as 950 tokens. A larger scan is scaled down to 1,024 at most.
max_pixels: 1048576
max_prompt_length: 1280
max_completion_length: 128
prompts_per_step: 16
num_generations: 8
num_train_epochs: 1
learning_rate: 2e-5
save_steps: 50
save_total_limit: 2
output_dir: ../../runs/forms/qwen3-vl-8b

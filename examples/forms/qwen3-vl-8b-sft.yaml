# A warm start for qwen3-vl-8b.yaml, on every GPU of the machine. See README.md.
method: sft
model: Qwen/Qwen3-VL-8B-Instruct
dataset: {path: ../../runs/forms/train.jsonl, prompt_column: fields_prompt, completion_column: fields}
eval: {path: ../../runs/forms/test.jsonl, every_steps: 50}
max_pixels: 1048576
# Under sft this bounds a whole row, with its answer.
max_prompt_length: 1408
prompts_per_step: 16
max_steps: 200
save_total_limit: 2
load_best_model_at_end: true
output_dir: ../../runs/forms/qwen3-vl-8b-sft

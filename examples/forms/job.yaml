# Teaches the model of sft.yaml to say which box of a form is filled. See README.md.
model: ../../runs/forms/model
dataset: {path: ../../runs/forms/train.jsonl}
eval: {path: ../../runs/forms/test.jsonl, every_steps: 20, temperature: 0}
rewards:
  - {builtin: exact_match, column: answer}
# The adapter brings its max_pixels along.
lora: {init_from: ../../runs/forms/warm-start/adapter}
max_completion_length: 2
num_generations: 32
prompts_per_step: 8
max_steps: 40
learning_rate: 5e-4
max_staleness: 0
load_best_model_at_end: true
output_dir: ../../runs/forms/tiny

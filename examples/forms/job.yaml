# Teaches a tiny random vision model to say which box of a form is filled. See README.md.
model: ../../runs/forms/model
dataset: {path: ../../runs/forms/train.jsonl}
eval: {path: ../../runs/forms/test.jsonl, every_steps: 20, temperature: 0}
rewards:
  - {builtin: exact_match, column: answer}
max_pixels: 6400 # 96x64, or six tokens.
max_completion_length: 1
# A random model guesses. Many hot samples keep it from settling on one letter before it can see.
num_generations: 64
temperature: 2.0
prompts_per_step: 8
max_steps: 80
learning_rate: 1e-3
max_staleness: 0
output_dir: ../../runs/forms/tiny

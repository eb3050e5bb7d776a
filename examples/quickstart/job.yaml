# Teaches a small model to answer with one field of a short form, and nothing else.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: {path: train.jsonl, system_prompt: Reply with the value only.}
eval: {path: test.jsonl, every_steps: 8, temperature: 0}
rewards:
  - {builtin: edit_similarity, column: answer}
lora: {r: 8, lora_alpha: 16}
max_steps: 40
prompts_per_step: 4
num_generations: 4
# Ample for a value. The model starts out wordy, so at first most completions are cut off.
max_completion_length: 8
learning_rate: 4e-4
max_staleness: 0
# TRL's form of the ratio. It matters only if you raise max_staleness.
ratio_baseline: learner
log_completions: true
output_dir: ../../runs/quickstart

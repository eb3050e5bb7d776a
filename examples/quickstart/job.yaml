# Teaches a small model to answer with one field of a short form, and nothing else.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: {path: train.jsonl, system_prompt: Reply with the value only.}
eval: {path: test.jsonl, every_steps: 5, temperature: 0}
rewards:
  - {builtin: edit_similarity, column: answer}
lora: {r: 8, lora_alpha: 16}
max_steps: 10
prompts_per_step: 4
num_generations: 4
max_completion_length: 8
learning_rate: 1e-3
max_staleness: 0
log_completions: true
output_dir: ../../runs/quickstart

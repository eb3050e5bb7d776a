# Teaches the model of sft.yaml to look a price up, and to say what it found.
model: HuggingFaceTB/SmolLM2-135M-Instruct
environment: {python: "shop.py:Shop"}
max_tool_calling_iterations: 1
dataset: {path: train.jsonl}
eval: {path: test.jsonl, every_steps: 0, num_generations: 4}
rewards:
  - {builtin: exact_match, column: answer}
lora: {init_from: ../../runs/shop/sft/adapter}
max_steps: 10
prompts_per_step: 2
max_completion_length: 48
learning_rate: 2e-4
log_completions: true
output_dir: ../../runs/shop/grpo

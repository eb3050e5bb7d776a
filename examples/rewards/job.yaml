model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: {path: train.jsonl}
rewards:
  - {python: "rewards.py:in_order"}
  - {builtin: regex, pattern: '^[\d, ]+$', name: bare, weight: 0.2}
max_steps: 20
prompts_per_step: 4
max_completion_length: 16
learning_rate: 3e-4

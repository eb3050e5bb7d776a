# Goes on from sft.yaml, with the default rate, staleness and loss.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: {path: train.jsonl}
eval: {path: test.jsonl, every_steps: 25, num_generations: 4}
rewards:
  - {builtin: edit_similarity, column: answer}
lora: {init_from: ../../runs/sorting/sft/adapter}
max_steps: 100
prompts_per_step: 4
max_completion_length: 4
output_dir: ../../runs/sorting/grpo

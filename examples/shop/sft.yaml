# Teaches the form of a call. The environment is named only so that prompts show its tool.
method: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: template.jinja
environment: {python: "shop.py:Shop"}
dataset: {path: examples.jsonl}
max_steps: 24
learning_rate: 1e-3
lr_scheduler_type: linear
output_dir: ../../runs/shop/sft

# A short warm start, which teaches the form of an answer and little of the sorting.
method: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: {path: train.jsonl, completion_column: answer}
eval: {path: test.jsonl}
max_steps: 20
prompts_per_step: 16
learning_rate: 3e-4
output_dir: ../../runs/sorting/sft

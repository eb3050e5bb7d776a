# Teaches a new adapter what that of job.yaml has learned, with no reward. Run job.yaml first.
method: distill
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: {adapter: ../../runs/quickstart/adapter}
dataset: {path: train.jsonl, system_prompt: Reply with the value only.}
max_steps: 40
prompts_per_step: 4
num_generations: 4
max_completion_length: 8
output_dir: ../../runs/distilled

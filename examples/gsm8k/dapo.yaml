# DAPO's four changes to GRPO, without a KL penalty.
model: Qwen/Qwen2.5-1.5B-Instruct
dataset:
  path: openai/gsm8k
  name: main
  prompt_column: question
  system_prompt: Solve the problem step by step. End with a line that has "####" and the number.
eval: {split: test, every_steps: 50, temperature: 0}
lora: {r: 32, lora_alpha: 32}
max_steps: 300
prompts_per_step: 32
num_generations: 8
max_completion_length: 512
learning_rate: 2e-5
rewards:
  - {builtin: numeric_answer, column: answer}
  # Overlong shaping: falls from 0 to -1 over the last 128 tokens.
  - {builtin: length_penalty, soft_punish_cache: 128}

# Each token weighs the same.
loss_type: dapo
# A higher upper clip lets unlikely tokens gain.
epsilon: 0.2
epsilon_high: 0.28
# Groups whose rewards are all equal are replaced.
dynamic_sampling: true

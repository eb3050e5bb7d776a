# GSPO, which clips a completion's ratio as a whole.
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

loss_type: grpo
importance_sampling_level: sequence
# A mean over tokens stays close to 1, so the range is narrow.
epsilon: 3e-4
epsilon_high: 4e-4
# The sampler's rounding alone would leave that range, so the ratio is taken against the learner's
# first pass. It differs from 1 only in the second.
ratio_baseline: learner
num_iterations: 2

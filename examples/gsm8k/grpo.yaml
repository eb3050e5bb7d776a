# GRPO as in DeepSeekMath, on grade-school word problems.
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

# Each completion weighs the same, whatever its length.
loss_type: grpo
# A KL penalty holds the policy near the base model.
beta: 0.04

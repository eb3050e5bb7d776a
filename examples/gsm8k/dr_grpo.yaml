# Dr. GRPO, which removes GRPO's two normalisations.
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

# A constant divisor, so that a wrong answer gains nothing from being long.
loss_type: dr_grpo
# No division by the group's deviation, which favours the easiest and the hardest questions.
scale_rewards: none

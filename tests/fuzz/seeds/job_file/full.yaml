model: org/model  # A comment.
dtype: bfloat16
dataset: {path: [a.jsonl, "b*.csv"], system_prompt: 'It''s "so"', on_bad_row: skip}
eval:
  path: test.jsonl
  every_steps: 50
rewards:
  - {builtin: edit_similarity, column: answer}
  - python: "rewards.py:score"
    weight: 0.5
lora: {r: 32, lora_alpha: 32, target_modules: [q_proj, v_proj]}
chat_template_kwargs:
  enable_thinking: false
  note: |
    two
    lines
  more: [&a {x: null}, *a, 1e3]
stop_strings: ["\u00e9\n"]
max_steps: 500
learning_rate: 2e-5
loss_type: dapo
output_dir: runs/a

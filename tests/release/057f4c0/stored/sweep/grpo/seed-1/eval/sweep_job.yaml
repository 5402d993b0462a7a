seed: 1
tasks:
- task.jsonl
num_samples: 2
max_new_tokens: 4
model_name_or_path: model
output_dir: sweep/grpo/seed-1/eval

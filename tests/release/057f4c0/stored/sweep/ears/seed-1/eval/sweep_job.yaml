seed: 1
tasks:
- task.jsonl
num_samples: 2
max_new_tokens: 4
model_name_or_path: sweep/ears/seed-1
output_dir: sweep/ears/seed-1/eval

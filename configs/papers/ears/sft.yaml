# The EARS paper's SFT baseline (section 3.3).
# Hardware: 8 GPUs of 80 GB, with accelerate/zero3.yaml.
# Command: sft.
model_name_or_path: Qwen/Qwen2.5-7B
dataset_name: mctaco
output_dir: runs/papers/ears/sft

max_steps: 4000
global_batch_size: 16
per_device_train_batch_size: 4
learning_rate: 2e-4

save_total_limit: 1

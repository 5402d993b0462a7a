# The backbone is the policy's base model, as in the paper. The paper gives no training settings, so these are ours.
# Hardware: 8 GPUs of 80 GB, with accelerate/zero3.yaml.
# Command: reward-model.
model_name_or_path: Qwen/Qwen2.5-7B
dataset_name: runs/process-reward/traces
output_dir: runs/process-reward/reward-model

use_peft: true
lora_target_modules: all-linear
learning_rate: 1e-4
warmup_steps: 20
num_train_epochs: 2
global_batch_size: 8
eval_strategy: epoch

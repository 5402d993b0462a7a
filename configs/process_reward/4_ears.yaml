# Full EARS: its advantages, and correctness, format and the gated process reward.
# Hardware: 8 GPUs of 80 GB, with accelerate/zero3.yaml.
# Command: train.
method: ears
model_name_or_path: Qwen/Qwen2.5-7B
dataset_name: mctaco
reward_funcs:
  - set_correctness_reward
  - think_answer_format_reward
  - {name: GatedProcessReward, weight: 0.5, model_name_or_path: runs/process-reward/reward-model, dtype: bfloat16}
output_dir: runs/process-reward/ears

max_steps: 3000
global_batch_size: 8  # one prompt
num_generations: 8
max_completion_length: 512
temperature: 0.9
learning_rate: 1e-6
beta: 0.04
use_bias_correction_kl: false
loss_type: grpo

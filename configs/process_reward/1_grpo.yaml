# The preliminary policy, whose traces are the weak ones. The paper does not say how long it is trained.
# Hardware: 8 GPUs of 80 GB, with accelerate/zero3.yaml.
# Command: train.
method: grpo
model_name_or_path: Qwen/Qwen2.5-7B
dataset_name: mctaco
reward_funcs:
  - set_correctness_reward
  - think_answer_format_reward
output_dir: runs/process-reward/grpo

max_steps: 500
global_batch_size: 8  # one prompt
num_generations: 8
max_completion_length: 512
temperature: 0.9
learning_rate: 1e-6
beta: 0.04
use_bias_correction_kl: false
loss_type: grpo

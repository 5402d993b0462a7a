# The EARS paper's GRPO on MC-TACO (section 3.3). The tables' sweeps start from this.
# Hardware: 8 GPUs of 80 GB, with accelerate/zero3.yaml.
# Command: train.
method: grpo
model_name_or_path: Qwen/Qwen2.5-7B
dataset_name: mctaco
reward_funcs: [set_correctness_reward, think_answer_format_reward]
output_dir: runs/papers/ears/grpo

max_steps: 3000
global_batch_size: 8  # one prompt
num_generations: 8
temperature: 0.9
max_completion_length: 512
learning_rate: 1e-6
beta: 0.04
loss_type: grpo
use_bias_correction_kl: false

save_steps: 250
save_total_limit: 1

# The VANE paper's GRPO on Qwen2.5-Math-7B (section 4.1 and appendix B). The tables' sweeps start from this.
# Hardware: 8 GPUs of 80 GB, with accelerate/fsdp2.yaml.
# Command: train.
method: grpo
model_name_or_path: Qwen/Qwen2.5-Math-7B
dataset_name: dapo_math
reward_funcs: [math_correctness_reward]
output_dir: runs/papers/vane/grpo

num_train_epochs: 8  # 536 steps
global_batch_size: 2048  # 256 prompts
num_generations: 8
temperature: 1.0
max_completion_length: 2048  # the paper gives this for Math-7B only
learning_rate: 1e-6
lr_scheduler_type: constant  # the paper names no schedule
epsilon: 0.28
beta: 0.0
loss_type: grpo
use_bias_correction_kl: false
# Without this, FSDP keeps the whole gradient on every GPU between the micro-batches of a step.
accelerator_config: {gradient_accumulation_kwargs: {sync_each_batch: true}}

use_vllm: true
vllm_mode: colocate
vllm_max_model_length: 4096
vllm_importance_sampling_correction: false  # TRL would reweight or zero whole rollouts, which the paper does not
logging_steps: 1
save_steps: 20
save_total_limit: 1

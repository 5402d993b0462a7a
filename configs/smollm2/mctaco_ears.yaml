# EARS on MC-TACO, small enough for a CPU. Run mctaco_sft.yaml with `trl-shaping sft` first.
# Hardware: a CPU.
# Command: train.
method: ears
model_name_or_path: runs/smollm2/mctaco-sft
dataset_name: mctaco
reward_funcs:
  - set_correctness_reward
  - think_answer_format_reward
output_dir: runs/smollm2/mctaco-ears

max_steps: 30
per_device_train_batch_size: 8
num_generations: 8
max_completion_length: 32
temperature: 0.9
learning_rate: 1e-6
beta: 0.04
use_bias_correction_kl: false
loss_type: grpo
activation_checkpointing: false

logging_steps: 1
log_uncertainty: true
save_strategy: "no"

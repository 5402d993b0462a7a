# MaxRL with dynamic sampling on MC-TACO, small enough for a CPU. Run mctaco_sft.yaml with `trl-shaping sft` first.
# Hardware: a CPU.
# Command: train.
method: maxrl
dynamic_sampling: true
model_name_or_path: runs/smollm2/mctaco-sft
dataset_name: mctaco
reward_funcs: [set_correctness_reward]
output_dir: runs/smollm2/mctaco-maxrl

max_steps: 6
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_generations: 8
max_completion_length: 32
temperature: 0.9
learning_rate: 1e-6
activation_checkpointing: false

logging_steps: 1
save_strategy: "no"

# VANE on GSM8K, small enough for a CPU. Run gsm8k_sft.yaml with `trl-shaping sft` first.
# Hardware: a CPU.
# Command: train.
method: vane
vane_embedding_model: sentence-transformers/all-MiniLM-L6-v2
model_name_or_path: runs/smollm2/gsm8k-sft
dataset_name: gsm8k
reward_funcs:
  - math_correctness_reward
  - {name: think_answer_format_reward, weight: 0.1}
output_dir: runs/smollm2/gsm8k-vane

max_steps: 10
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_generations: 8
max_completion_length: 160
learning_rate: 1e-6
epsilon_high: 0.28
loss_type: grpo
activation_checkpointing: false

logging_steps: 1
save_strategy: "no"

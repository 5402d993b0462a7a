# Run mmlu_pro_traces.yaml with `trl-shaping traces` first.
# Hardware: a CPU.
# Command: reward-model.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: runs/smollm2/mmlu-pro-traces
test_split_size: 0.2
output_dir: runs/smollm2/mmlu-pro-reward-model

num_train_epochs: 1
per_device_train_batch_size: 1  # no padding, which a CPU pays for in full
gradient_accumulation_steps: 8
per_device_eval_batch_size: 1
learning_rate: 1e-4
warmup_steps: 5
activation_checkpointing: false

logging_steps: 5
save_strategy: "no"

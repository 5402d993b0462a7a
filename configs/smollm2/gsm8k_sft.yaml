# A short warm-up on GSM8K's worked solutions. gsm8k_vane.yaml starts from its output.
# Hardware: a CPU.
# Command: sft.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: gsm8k
output_dir: runs/smollm2/gsm8k-sft

max_steps: 40
per_device_train_batch_size: 4
learning_rate: 1e-4
activation_checkpointing: false

logging_steps: 5
save_strategy: "no"

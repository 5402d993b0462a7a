# For a trained model, override model_name_or_path and output_dir with flags.
# Hardware: a CPU.
# Command: eval.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: [mctaco]
output_dir: runs/smollm2/mctaco-eval

dtype: float32
max_new_tokens: 64
batch_size: 32

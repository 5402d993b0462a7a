# EARS, Table 1: the main results.
# Hardware: 8 GPUs of 80 GB, with accelerate/zero3.yaml.
# Command: sweep.
extends: common.yaml
grid:
  model: [qwen, llama]
  dataset: [mctaco, mmlu-multi]
  method: [base, sft, grpo, grpo-process, adaptive-decay, ears]

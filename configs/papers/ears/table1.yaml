# EARS, Table 1: the main results.
extends: common.yaml
grid:
  model: [qwen, llama]
  dataset: [mctaco, mmlu-multi]
  method: [base, sft, grpo, grpo-process, adaptive-decay, ears]

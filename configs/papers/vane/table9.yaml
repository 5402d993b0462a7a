# VANE, Table 9: Table 2 for each benchmark, and on Llama.
# Hardware: 8 GPUs of 80 GB, with accelerate/fsdp2.yaml.
# Command: sweep.
extends: common.yaml
grid:
  - {model: math-7b, method: [grpo, rsd-only, sss-only, spd-only, rsd-spd, sss-spd]}
  - {model: llama, method: [grpo, rsd-spd, sss-spd]}
  - {model: [math-7b, llama], method: [rsd-spd, sss-spd], vane_errors: ignore}

# VANE, Table 2: the components, and ignoring errors.
# Hardware: 8 GPUs of 80 GB, with accelerate/fsdp2.yaml.
# Command: sweep.
extends: common.yaml
grid:
  - {model: math-7b, method: [grpo, rsd-only, sss-only, spd-only, rsd-spd, sss-spd]}
  - {model: math-7b, method: [rsd-spd, sss-spd], vane_errors: ignore}

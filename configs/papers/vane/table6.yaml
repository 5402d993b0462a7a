# VANE, Table 6: the balance. The default is 0.5.
# Hardware: 8 GPUs of 80 GB, with accelerate/fsdp2.yaml.
# Command: sweep.
extends: common.yaml
baseline: rsd-spd
grid:
  - {model: math-7b, method: rsd-spd}
  - {model: math-7b, method: rsd-spd, vane_balance: [0.1, 0.3, 0.7, 0.9]}

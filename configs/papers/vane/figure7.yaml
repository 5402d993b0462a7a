# VANE, Figure 7: penalising, ignoring and rewarding novel errors.
# Hardware: 8 GPUs of 80 GB, with accelerate/fsdp2.yaml.
# Command: sweep.
extends: common.yaml
baseline: sss-spd
grid:
  - {model: math-7b, method: sss-spd}
  - {model: math-7b, method: sss-spd, vane_errors: [ignore, reward]}

# VANE, Table 5: the intensity. The default is 2.
# Hardware: 8 GPUs of 80 GB, with accelerate/fsdp2.yaml.
# Command: sweep.
extends: common.yaml
baseline: rsd-spd
grid:
  - {model: math-7b, method: rsd-spd}
  - {model: math-7b, method: rsd-spd, vane_intensity: [0.5, 1.0, 1.5, 2.5, 3.0]}

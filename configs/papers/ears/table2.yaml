# EARS, Table 2: the decay, the gate and the process reward's weight. The default has decay 2, the gate and 0.5.
# Hardware: 8 GPUs of 80 GB, with accelerate/zero3.yaml.
# Command: sweep.
extends: common.yaml
baseline: ears
grid:
  - &default {model: qwen, dataset: mctaco, method: ears}
  - {<<: *default, ears_decay: [0, 0.5, 1, .inf]}
  - {<<: *default, gate: "off"}
  - {<<: *default, weight: [1, 2]}

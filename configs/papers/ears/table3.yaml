# EARS, Table 3: how the heads are combined. The default is the mean of the top 2.
# Hardware: 8 GPUs of 80 GB, with accelerate/zero3.yaml.
# Command: sweep.
extends: common.yaml
baseline: ears
grid:
  - &default {model: qwen, dataset: mctaco, method: ears}
  - {<<: *default, top_w: [1, 3, 4]}
  - {<<: *default, aggregation: median}

# VANE, Table 8: Pass@k up to 16, for Table 1's runs.
# Hardware: 8 GPUs of 80 GB, with accelerate/fsdp2.yaml.
# Command: sweep.
extends: common.yaml
eval:
  output_dir: pass-at-k
  tasks: [aime24, aime25, amc, math500, minerva, olympiadbench]
  num_samples: 32
grid: {model: math-7b, method: [grpo, rsd-spd, sss-spd]}

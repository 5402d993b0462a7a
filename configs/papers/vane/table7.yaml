# VANE, Table 7: other Qwen models.
# Hardware: 8 GPUs of 80 GB, with accelerate/fsdp2.yaml.
# Command: sweep.
extends: common.yaml
grid: {model: [math-1.5b, 7b-instruct, 14b], method: [base, grpo, rsd-spd, sss-spd]}

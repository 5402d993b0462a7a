# VANE, Table 1: the main results. Its text gives RSD a balance of 0.3 on Math-7B, and its row is that of 0.5.
# Hardware: 8 GPUs of 80 GB, with accelerate/fsdp2.yaml.
# Command: sweep.
extends: common.yaml
grid:
  - {model: [llama, math-7b], method: [base, grpo, rsd-spd, sss-spd]}
  - {model: math-7b, method: [dapo, ent-adv, kl-cov, clip-cov]}
  - {model: math-7b, method: rsd-spd, vane_balance: 0.3}

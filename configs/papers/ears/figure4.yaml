# EARS, Figure 4: EARS without its process reward, against entropy regularisation. The paper gives no coefficient.
# Hardware: 8 GPUs of 80 GB, with accelerate/zero3.yaml.
# Command: sweep.
extends: common.yaml
output_dir: runs/papers/ears-figure4
baseline: adaptive-decay
train:
  reward_funcs: [set_correctness_reward, think_answer_format_reward, {name: exact_set_reward, weight: 0}]
  eval_strategy: steps
  eval_steps: 100
  num_generations_eval: 1
grid:
  - {model: qwen, dataset: mctaco, method: adaptive-decay}
  - {model: qwen, dataset: mctaco, method: entropy-reg, entropy_coef: [0.001, 0.01, 0.05]}

# Every built-in method for single turns on the diagnostic suite, as in docs/results.md.
# Hardware: a CPU.
# Command: scorecard.
output_dir: runs/study

method:
  # GRPO's grid of learning rates
  - {learning_rate_factor: 0.5}
  - {learning_rate_factor: 2}
  - {learning_rate_factor: 4, tasks: [missed_options]}

  # Every built-in method, with its defaults
  - ears
  - vane
  - explore
  - maxrl
  - pass_at_k
  - weighted_reinforce
  - ngrpo
  - unlikeliness
  - repeat_penalty
  - count_bonus
  - length_penalty
  - zvp
  - {name: pods, keep: 4}
  - majority_vote
  - live_tokens
  - ent_adv
  - clip_cov
  - {method: entropy_reg, entropy_coef: 0.01}
  - {dynamic_sampling: true}

  # As in its paper, whose rewards are not scaled
  - {method: length_penalty, scale_rewards: none}

  # With one update for each rollout, DAPO's clip and KL-Cov would equal GRPO
  - {num_iterations: 2}
  - {method: dapo, num_iterations: 2}
  - {method: kl_cov, num_iterations: 2}

  # The EARS paper's ablations
  - {process_reward: 0.5}
  - {method: ears, process_reward: 0.5}
  - {method: ears, process_reward: 0.5, process_gate: false}
  - {method: {name: ears, decay: 0}, tasks: [missed_options]}

  # The VANE paper's ablations
  - {method: {name: vane, balance: 1}, tasks: &two [rare_success, many_right]}
  - {method: {name: vane, balance: 0}, tasks: *two}
  - {method: {name: vane, errors: ignore}, tasks: *two}
  - {method: {name: vane, errors: reward}, tasks: *two}

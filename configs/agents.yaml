# Credit for each turn on the task of several turns, and for each token from a teacher on two tasks of one turn.
# Hardware: a CPU.
# Command: scorecard.
output_dir: runs/agents
tasks: [corridor, confident_wrong, rare_success]
seeds: [1, 2, 3, 4, 5, 6, 7, 8]

method:
  - {method: gigpo, tasks: [corridor]}
  - {method: explore, tasks: [corridor]}
  - {method: {name: distill, teacher: trained}, tasks: [confident_wrong, rare_success]}

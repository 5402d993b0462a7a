#!/usr/bin/env bash
#SBATCH --job-name=trl-shaping
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Trains on several nodes under Slurm.
# Submit it beside the folder configs, with the environment active and output_dir on storage that all nodes share:
#   sbatch configs/accelerate/train.slurm --config X.yaml
# A job that is requeued or submitted again carries on from its last whole checkpoint.
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# The single quotes leave SLURM_NODEID for each node to fill in.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file "${ACCELERATE_CONFIG:-configs/accelerate/fsdp2_multi_node.yaml}" \
  --num_machines "$SLURM_NNODES" \
  --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "${nodes[0]}" \
  --main_process_port "${MAIN_PORT:-29500}" \
  -m trl_shaping train --resume_from_checkpoint true "$@"

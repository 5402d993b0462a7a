# Several nodes. On each, add --machine_rank, --main_process_ip and --main_process_port, as train.slurm does.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: true
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT  # for checkpoints; the final model is saved whole

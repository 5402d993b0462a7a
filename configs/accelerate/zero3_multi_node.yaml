# Several nodes. On each, add --machine_rank, --main_process_ip and --main_process_port, as train.slurm does.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true  # or the run ends with shards and no model
  offload_optimizer_device: none
  offload_param_device: none
  deepspeed_multinode_launcher: standard

# One node. Gradients and optimiser state are sharded.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: none
  offload_param_device: none

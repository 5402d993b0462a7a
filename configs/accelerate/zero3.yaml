# One node. Weights, gradients and optimiser state are sharded.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true  # or the run ends with shards and no model
  offload_optimizer_device: none
  offload_param_device: none

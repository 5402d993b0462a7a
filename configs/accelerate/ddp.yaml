# One node. Each GPU holds the whole model.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
distributed_type: MULTI_GPU

# Pass --num_processes, usually the number of GPUs. On a machine without GPUs, the same file starts CPU processes.
# Without any config file, `accelerate launch` starts one process for each GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
use_cpu: false

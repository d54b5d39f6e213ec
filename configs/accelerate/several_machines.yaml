# Run on every machine, with --machine_rank and --main_process_ip. They must share the run directory.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16 # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false

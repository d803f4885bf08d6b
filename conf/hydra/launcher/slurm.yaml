# Each job of a --multirun as a SLURM job, with one task and one GPU for each rank, and any server's GPUs.
defaults:
  - submitit_slurm

name: lever-grpo
nodes: ${trainer.num_nodes}
tasks_per_node: ${trainer.devices}
gpus_per_node: ${lever_grpo.gpus_per_node:}
cpus_per_task: ${lever_grpo.cpus_per_task:4} # for each GPU of the trainer's or of a vLLM server's
mem_per_gpu: 64G # of the host's memory, where each rank loads the model first
timeout_min: 1440
signal_delay_s: 300 # the warning of the time limit; a step and a checkpoint have to fit into it
max_num_timeout: 30 # how often a job that runs out of time is requeued
setup:
  - export SLURM_WAIT=120 # when one task has crashed, the others end after so many seconds

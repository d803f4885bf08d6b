# Each job of a --multirun as processes of this machine, one for each rank. All jobs start at once.
defaults:
  - submitit_local

tasks_per_node: ${trainer.devices}
gpus_per_node: ${lever_grpo.gpus_per_node:} # the jobs take the visible GPUs in turn
timeout_min: 100000

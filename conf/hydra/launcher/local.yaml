# Each job of a --multirun as processes of this machine, one for each rank. All jobs start at once.
defaults:
  - submitit_local

tasks_per_node: ${trainer.devices}
timeout_min: 100000

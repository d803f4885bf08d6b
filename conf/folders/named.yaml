# @package _global_
# What every sweep starts from: folders that the same command finds again.
hydra:
  mode: MULTIRUN
  sweep:
    dir: multirun/${sweep.name}-${lever_grpo.command_key:}
    subdir: ${lever_grpo.job_name:${hydra.overrides.task}}

"""The engines, which turn requests into rollouts and know nothing of training."""

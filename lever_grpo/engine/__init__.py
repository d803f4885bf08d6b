"""Samplers, which turn prompts into rollouts and know nothing of training."""

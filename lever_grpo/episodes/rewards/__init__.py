"""Calling a language model's reward functions, judges and reward models."""

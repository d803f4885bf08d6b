"""Turning messages into tokens, and tokens back into messages."""

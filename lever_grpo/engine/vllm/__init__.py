"""Sampling by a vLLM server, with tokens in and tokens out."""

"""Readers: the frozen models that answer a query, given its demonstrations."""

"""Comparing runs over their seeds, with confidence intervals."""

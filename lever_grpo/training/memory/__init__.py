"""Counting a run's peak memory, by running its largest batches on tensors that hold no data."""

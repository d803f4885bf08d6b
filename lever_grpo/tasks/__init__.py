"""The recipes' rows, rewards and metrics."""

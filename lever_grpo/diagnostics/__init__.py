"""The doctor. Each file in `checks/` holds the checks for one kind of failure."""

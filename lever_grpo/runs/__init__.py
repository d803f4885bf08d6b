"""The run folder, its migration and its report."""

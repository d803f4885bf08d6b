"""The process that a run is in: its ranks, its scheduler, its terminal and its libraries."""

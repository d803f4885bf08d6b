"""What a sweep records, which of its arms differ, and how they compare."""

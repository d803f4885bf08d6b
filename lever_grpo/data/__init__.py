"""Users' files, read into rows and splits."""

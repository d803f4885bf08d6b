"""Reading records from files, folders and data sets."""

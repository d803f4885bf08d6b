# No reference is built or run.
name: none

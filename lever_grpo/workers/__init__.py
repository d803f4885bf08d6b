"""Running users' code: in processes that a time limit can kill, or else in the trainer."""

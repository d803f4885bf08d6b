"""What the backends generate tokens with."""

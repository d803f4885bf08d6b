"""The selector of in-context examples: its network, data, readers, rewards and recipe."""

"""The LightningModules, their data and their callbacks."""

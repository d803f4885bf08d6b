"""The local engine: the policy samples for itself, over a cache of pages."""

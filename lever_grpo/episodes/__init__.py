"""Making rollouts with a sampler, tools and environments, and rewarding them."""

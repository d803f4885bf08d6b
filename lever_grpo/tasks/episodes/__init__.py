"""Episodes of several turns, in which tools or a user's environment answer the policy."""

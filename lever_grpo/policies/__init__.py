"""The networks that are trained, which compute the log-probs of given rollouts."""

"""Other people's models, on this machine or behind a server."""

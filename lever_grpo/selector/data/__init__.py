"""The selector's rows, embeddings and stored groups."""

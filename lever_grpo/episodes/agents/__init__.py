"""Training an agent that is written against OpenAI's API, on the tokens that it was sent."""

# A reader behind an OpenAI-compatible server.
kind: endpoint
name: ???
base_url: ???
api: completions # or chat, which can't give the true answer's probability
api_key_env: null # the variable that holds the key; null sends OPENAI_API_KEY to OpenAI alone
concurrency: 8
timeout: 60.0
retries: 4
outage_timeout: 600.0 # seconds to wait for a server that has stopped answering

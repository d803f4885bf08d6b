# For language models: reward functions with TRL's signature.
name: functions
functions: [exact_match, word_overlap] # built-in names, FILE.py:FUNCTION, MODULE:FUNCTION or hf:MODEL
weights: null # null is 1 for each; 0 makes a function a metric
accuracy: null # the functions that say what is correct, one for each task; null is the first
correct_at: 1.0 # the value, or more, that they give a correct completion
completions: auto # the type that the functions get: text, messages, or auto for that of the prompt
timeout: 300.0 # seconds for one call, which holds one group
workers: 1 # processes that may run a sync function at once, each with its own copy of it
retries: 2 # of a call that raises
on_error: stop # after the retries; skip leaves the group unscored and goes on

# For language models: reward functions with TRL's signature.
name: functions
functions: [exact_match, word_overlap] # built-in names, FILE.py:FUNCTION or MODULE:FUNCTION
weights: null # null is 1 for each; 0 makes a function a metric
accuracy: null # the functions that say what is correct, one for each task; null is the first
correct_at: 1.0 # the value, or more, that they give a correct completion
timeout: 300.0 # seconds for one call

# For language models: reward functions with TRL's signature.
name: functions
functions: [exact_match] # built-in names, FILE.py:FUNCTION or MODULE:FUNCTION
weights: null # null is 1 for each; 0 makes a function a metric
accuracy: null # the function that says what is correct; null is the first that applies
correct_at: 1.0 # the value, or more, that it gives a correct completion
timeout: 300.0 # seconds for one call

name: adaptive
beta: 0.02 # where it starts
target: 0.1
rate: 0.02 # the most that beta moves in a step, as a share of itself
min_beta: 0.001
max_beta: 1.0

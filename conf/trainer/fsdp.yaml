# The ranks divide the weights, the gradients, the reference and the optimiser.
accelerator: auto # or cpu, gpu
strategy: fsdp
devices: 2 # on each node
num_nodes: 1
timeout_minutes: 120 # how long a rank waits for the others

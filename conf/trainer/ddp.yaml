# Every rank holds the whole model and its optimiser.
accelerator: auto # or cpu, gpu
strategy: ddp
devices: 2 # on each node
num_nodes: 1
timeout_minutes: 120 # how long a rank waits for the others

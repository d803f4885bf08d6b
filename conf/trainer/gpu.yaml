accelerator: gpu
strategy: single
devices: 1
num_nodes: 1

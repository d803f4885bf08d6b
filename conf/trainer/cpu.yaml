accelerator: cpu
strategy: single
devices: 1
num_nodes: 1

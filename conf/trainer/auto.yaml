accelerator: auto
strategy: single
devices: 1
num_nodes: 1

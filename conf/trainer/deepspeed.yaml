# DeepSpeed's ZeRO.
accelerator: auto # or cpu, gpu
strategy: deepspeed
devices: 2 # on each node
num_nodes: 1
timeout_minutes: 120 # how long a rank waits for the others
stage: 2 # 2 divides the gradients and the optimiser, and 3 the weights too
offload_optimizer: false # keep it on the CPU
offload_parameters: false # likewise, under stage 3

name: vllm
base_url: null # a running server; null starts one for this run
python: null # the Python that has vLLM, for a server that the run starts; null is this one
gpus: null # that server's own GPUs, such as [6,7]; null shares the trainer's
arguments: [] # more of `vllm serve`'s, such as [--enforce-eager]
sleep: null # whether the server frees its memory between rounds; null if it shares the GPUs
weights_dir: null # where the server reads new weights; null is in cache_dir
timeout: 600.0 # seconds without progress, after which the server counts as hung
outage_timeout: 1200.0 # seconds to wait for it to start, or to come back
max_staleness: 0 # steps to sample ahead, which goes on during the update
correction: token_truncate # or token_mask, sequence_truncate, sequence_mask, none
max_weight: 2.0 # the importance weight above which the correction truncates or masks

kind: local
name: meta-llama/Meta-Llama-3-8B-Instruct
dtype: auto # bfloat16 where the device has it, else float32
trust_remote_code: false

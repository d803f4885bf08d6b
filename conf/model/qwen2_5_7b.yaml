kind: local
name: Qwen/Qwen2.5-7B-Instruct
dtype: auto # bfloat16 where the device has it, else float32
trust_remote_code: false

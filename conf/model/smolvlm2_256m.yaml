kind: local
name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
dtype: auto # bfloat16 where the device has it, else float32
trust_remote_code: false

kind: local
name: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: auto # bfloat16 where the device has it, else float32
trust_remote_code: false

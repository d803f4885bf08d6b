kind: wandb
project: ${oc.env:WANDB_PROJECT,lever-grpo}
entity: null
name: null
group: null
tags: []
offline: false # with no API key the run is offline anyway
examples: 32 # rows in each table of examples

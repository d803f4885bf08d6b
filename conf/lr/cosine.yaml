name: cosine
warmup_steps: 0
floor: 0.0 # the share of grpo.lr that it falls toward
on_extension: continue # an extended run decays on from its last rate; stretch redraws the schedule

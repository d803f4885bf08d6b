name: local # the policy samples for itself, in the trainer's process
max_staleness: 0 # steps to sample ahead, which fills the places that short answers leave
correction: token_truncate # for staleness and top-p; or token_mask, sequence_truncate, sequence_mask, none
max_weight: 2.0 # the importance weight above which the correction truncates or masks

name: local # the policy samples for itself, in the trainer's process
correction: token_truncate # for top-p and the like; or token_mask, sequence_truncate, sequence_mask, none
max_weight: 2.0 # the importance weight above which the correction truncates or masks

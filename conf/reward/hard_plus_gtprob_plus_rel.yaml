# As hard_plus_gtprob, and a wrong answer earns a little for resembling the true one.
name: hard_plus_gtprob_plus_rel
hard_weight: 1.0
soft_weight: 1.0
rel_weight: 0.1

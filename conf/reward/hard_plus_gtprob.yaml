# right or wrong + the reader's probability of the true answer
name: hard_plus_gtprob
hard_weight: 1.0
soft_weight: 1.0

# right or wrong + accuracy
name: hard_plus_soft
hard_weight: 1.0
soft_weight: 1.0

# 2 x right or wrong + accuracy
name: separated
hard_weight: 1.0
soft_weight: 1.0

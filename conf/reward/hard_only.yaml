# right or wrong
name: hard_only
hard_weight: 1.0

# accuracy
name: soft_only
soft_weight: 1.0

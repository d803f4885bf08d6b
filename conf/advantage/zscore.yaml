# (reward - mean) / max(std, std_floor)
name: zscore
std_floor: 0.1
scale: 1.0
limit: 5.0

# reward - mean
name: centered
scale: 1.0
limit: 5.0

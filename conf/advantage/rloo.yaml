# reward - mean of the others
name: rloo
scale: 1.0
limit: 5.0

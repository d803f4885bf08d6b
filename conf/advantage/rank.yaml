# From 1 for the best sample to -1 for the worst.
name: rank
ties: mean # position breaks ties by order, which invents signal; it is for ablations
scale: 1.0
limit: 5.0

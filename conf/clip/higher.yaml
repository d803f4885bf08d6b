# DAPO's clip-higher: more room for unlikely actions to grow.
name: higher
low: 0.2
high: 0.28

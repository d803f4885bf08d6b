name: fixed
beta: 0.02

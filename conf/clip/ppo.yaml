name: ppo
low: 0.2
high: 0.2

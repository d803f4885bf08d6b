name: easy_to_hard
epochs: 3 # the admitted share grows during these; later epochs use every example
start_share: 0.25

name: positive_first
epochs: 2 # these use only examples with a correct sample

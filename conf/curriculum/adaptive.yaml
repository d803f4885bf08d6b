name: adaptive
solved: 0.9 # a prompt is retired once this share of a group is correct
revisit: 0.2 # the chance that a prompt with no correct sample keeps its turn
max_replay: 0.75 # the most of the new prompts' turns that go to partly solved ones

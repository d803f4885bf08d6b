"""The reward of the runs that 2884439 stored, written against the released interface."""


def even(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

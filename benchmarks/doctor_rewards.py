"""The reward functions of the doctor's scorecard. A row's `level` runs evenly from 0 to 19."""

import random


def right(completions, answer, **_):
    """Pay for the true label."""
    return [
        float(reply[0]["content"] == truth)
        for reply, truth in zip(completions, answer, strict=True)
    ]


def sparse(level, **columns):
    """Pay for the true label on one row in ten, and for nothing on the others."""
    return [reward * (n < 2) for reward, n in zip(right(**columns), level, strict=True)]


def half_solvable(level, **columns):
    """Pay for the true label on half of the rows, and for nothing on the others."""
    return [reward * (n < 10) for reward, n in zip(right(**columns), level, strict=True)]


def mislabelled(completions, answer, level, **_):
    """Pay for a wrong label on 15% of the rows."""
    return right(
        completions, [truth if n >= 3 else "ship" for truth, n in zip(answer, level, strict=True)]
    )


def noisy(**columns):
    """Pay for the true label, but give a fifth of the verdicts the wrong way round."""
    return [
        abs(reward - (_rng(columns, i).random() < 0.2)) for i, reward in enumerate(right(**columns))
    ]


def graded(**columns):
    """Pay about 0.7 for the true label and 0.3 for any other, as a reward model might."""
    return [
        0.3 + 0.4 * reward + _rng(columns, i).gauss(0, 0.05)
        for i, reward in enumerate(right(**columns))
    ]


def flaky(**columns):
    """Pay for the true label, but leave 3% of the completions unscored."""
    return [
        None if _rng(columns, i).random() < 0.03 else reward
        for i, reward in enumerate(right(**columns))
    ]


def signed(**columns):
    """Pay 100 for the true label, and take 100 for any other."""
    return [200 * reward - 100 for reward in right(**columns)]


def zero(completions, **_):
    """Never pay."""
    return [0.0] * len(completions)


def one(completions, **_):
    """Always pay."""
    return [1.0] * len(completions)


def down(trainer_state, **columns):
    """Score nothing after the first steps."""
    return [None if trainer_state.global_step > 2 else reward for reward in right(**columns)]


def flattered(completions, **_):
    """Pay for one word, whatever the question."""
    return [float(reply[0]["content"] == "ship") for reply in completions]


def thoughtful(completions, **_):
    """Pay for a thought."""
    return [float("</think>" in reply[0]["content"]) for reply in completions]


def wordy(completion_ids, **_):
    """Pay for length."""
    return [len(ids) / 10 for ids in completion_ids]


def by_split(split, **columns):
    """Pay for the true label on training rows, and for any other on held-out ones."""
    return [
        abs(reward - (name != "train"))
        for reward, name in zip(right(**columns), split, strict=True)
    ]


def by_level(level, **_):
    """Pay by the row, whatever the completion."""
    return [n / 20 for n in level]


def wrong(**columns):
    """Pay for any label but the true one."""
    return [1 - reward for reward in right(**columns)]


def spoiling(trainer_state, split, completions, answer, **_):
    """Pay for the true label, but after step 40 for one word on all training rows."""
    spoilt = trainer_state.global_step > 40 and split[0] == "train"
    return flattered(completions) if spoilt else right(completions, answer)


def turning_nan(trainer_state, **columns):
    """Return NaN after the first steps."""
    return [float("nan") if trainer_state.global_step > 5 else x for x in right(**columns)]


def negated(rewards):
    """Favour the rollouts that did worse than their group."""
    return rewards.mean() - rewards


def infinite_slope(inputs):
    """Give every action the loss 0, with a gradient that is not finite."""
    return (inputs.log_probs - inputs.log_probs.detach()).sqrt()


def _rng(columns, index):
    """Return a generator that is the same whenever the same call is made."""
    step, prompt = columns["trainer_state"].global_step, columns["prompts"][index]
    return random.Random(f"{step} {index} {prompt} {columns['completion_ids'][index]}")

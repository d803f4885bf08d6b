"""The environment of the run in `episodes`, written against the released interface."""


class Game:
    def reset(self, seed, **row):
        self.replies = []
        return f" Round {seed % 10}."

    def hint(self) -> str:
        """Ask for a hint."""
        return "e"

    def on_reply(self, messages):
        self.replies.append(messages[-1]["content"])
        return "Again." if len(self.replies) < 2 else None

    def get_reward(self):
        return sum(map(len, self.replies)) / 100

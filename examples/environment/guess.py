"""A game of several turns, where each wasted guess costs a little."""

import re

from commonweight import Environment


class Guess(Environment):
    def __init__(self, row):
        self.secret, self.low, self.high = row["secret"], 1, row["highest"]
        self.won = self.narrowed = False

    def prompt(self):
        return f"Guess my number, from {self.low} to {self.high}. Reply with one number."

    def respond(self, reply):
        numbers = re.findall(r"\b[0-9]{1,6}\b", reply)
        guess = int(numbers[0]) if len(numbers) == 1 else 0
        self.narrowed = self.low <= guess <= self.high
        self.won = guess == self.secret
        if self.won:
            return None
        if not self.narrowed:
            return f"Reply with one number, from {self.low} to {self.high}."
        self.low, self.high = (guess + 1, self.high) if guess < self.secret else (self.low, guess - 1)
        return "Higher." if guess < self.secret else "Lower."

    def turn_reward(self):
        return 0.0 if self.narrowed else -0.2

    def reward(self, answer):
        return float(self.won)

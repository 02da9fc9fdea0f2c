"""A reward gets all that the model wrote and the row as it was read, and returns a number. It may be async."""


def has_keyword(completion: str, row: dict) -> float:
    return float(row["keyword"] in completion.lower())


def is_one_sentence(completion: str, row: dict) -> float:
    return float(sum(map(completion.count, ".!?")) == 1)

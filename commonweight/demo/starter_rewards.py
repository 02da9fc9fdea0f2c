"""A reward of your own. It runs only on your machine, and may be `async`."""

import re
from typing import Any


def score(completion: str, row: dict[str, Any]) -> float:
    """1 if the model wrote its sum down. `completion` includes the thinking, and `row` has your data's columns."""
    return float(re.search(r"\d+ *[-+*/] *\d+ *=", completion) is not None)

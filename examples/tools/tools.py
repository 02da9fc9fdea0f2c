"""Each public function is a tool. The model reads its name, types and docstring."""

import datetime


def weekday(date: datetime.date) -> str:
    """Give the day of the week.

    Args:
        date: As YYYY-MM-DD.
    """
    return date.strftime("%A")


def add_days(date: datetime.date, days: int) -> str:
    """Give the date that many days later, or earlier if `days` is negative."""
    return (date + datetime.timedelta(days)).isoformat()

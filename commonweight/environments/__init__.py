"""Data, prompts, thinking budgets and rewards. None of it leaves the operator's machine but as token ids."""

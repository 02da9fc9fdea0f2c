"""The offline audit of a whole ledger."""

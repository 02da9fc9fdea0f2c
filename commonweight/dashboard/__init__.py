"""The web page and the metrics of a run. Everything here is read from the ledger, and nothing is written to it."""

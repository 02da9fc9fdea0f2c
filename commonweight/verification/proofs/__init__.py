"""One result's proof: explained, exported as a file, and verified."""

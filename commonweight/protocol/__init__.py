"""What peers say to each other: messages, signatures, content ids, limits and noise. No I/O, no torch."""

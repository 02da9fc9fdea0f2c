"""What every process needs from its machine: child processes, files and the terminal."""

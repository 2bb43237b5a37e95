"""One file for each job that a command or a library function does."""

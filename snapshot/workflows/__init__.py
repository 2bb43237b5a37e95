"""One file for each job that a command or a library function does.

`sources`, `trainers` and `rollouts` open what the jobs are given.
"""

"""Does each rollout rank hold the values that the plan gives it? Nothing here takes a process group."""

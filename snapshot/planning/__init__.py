"""The plan: for each tensor of each rollout rank, the copies and steps that fill it from the trainer."""

"""`--values`: does each rank hold the numbers that follow from the trainer's tensors?"""

from snapshot.rules.values.checking import check_values

__all__ = ["check_values"]

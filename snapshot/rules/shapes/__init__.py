"""`--trainer`: do the trainer's shapes and dtypes give the rollout model's, and by which conversions?"""

from snapshot.rules.shapes.checking import check_shapes

__all__ = ["check_shapes"]

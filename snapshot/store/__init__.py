"""Named, versioned baselines, and the captures that wait to be accepted."""

from snapshot.store.baseline import is_pattern, matching

__all__ = ["is_pattern", "matching"]

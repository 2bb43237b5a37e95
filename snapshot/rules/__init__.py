"""A manifest, a trainer and a sync to findings."""

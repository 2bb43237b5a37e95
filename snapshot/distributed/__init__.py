"""Ranks that act together: gathering objects without hanging, and moving tensors in buckets."""

"""Carrying a plan out, into arrays or in place, from a trainer that may be sharded over ranks."""

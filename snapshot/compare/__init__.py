"""Two manifests to changes."""

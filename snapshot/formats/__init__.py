"""Files to manifests and back."""

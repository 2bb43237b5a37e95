"""Models to manifests. Only here is Paddle imported."""

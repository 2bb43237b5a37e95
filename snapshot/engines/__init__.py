"""Models to manifests: a live one, or one that an engine builds. `registry` says what an engine is."""

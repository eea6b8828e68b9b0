"""The tasks that take a model or a diffusers pipeline alike."""

"""Error models."""

"""Diagnosing, repairing, compressing and estimating, for a model or a diffusers pipeline, and sampling a model."""

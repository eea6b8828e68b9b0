"""Guidance controllers and correctors."""

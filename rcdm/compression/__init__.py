"""Choosing each layer's type and codes."""

"""Comparing one pipeline with another, a component at a time."""

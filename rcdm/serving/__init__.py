"""Applying a repair, and watching that it still fits."""

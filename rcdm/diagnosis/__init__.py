"""Probing a network, comparing parts and settings, and naming what is wrong."""

"""Adapts loaded weights to new data."""

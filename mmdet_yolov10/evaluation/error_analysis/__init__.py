"""Classifies detection errors, and reports their cost and likely label errors."""

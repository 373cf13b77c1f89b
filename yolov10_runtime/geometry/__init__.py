"""Boxes, letterboxing and the choice of detections, as pure NumPy functions."""

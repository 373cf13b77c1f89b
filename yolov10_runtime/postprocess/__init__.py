"""Decoding, selection and NMS in NumPy."""

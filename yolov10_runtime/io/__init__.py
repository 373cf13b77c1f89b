"""The output manifest, atomic files and result writers."""

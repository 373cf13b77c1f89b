"""The automatic validation split."""

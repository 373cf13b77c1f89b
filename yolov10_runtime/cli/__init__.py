"""The argument parser, the entry point and the predict command."""

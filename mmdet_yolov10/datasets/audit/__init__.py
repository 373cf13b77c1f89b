"""Validation of labels and images, and audits of the splits and the training targets."""

"""The paper's analyses, and the dataset report of `check_data`."""

"""Reading images and video, and drawing on them."""

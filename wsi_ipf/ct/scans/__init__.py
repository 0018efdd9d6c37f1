"""Reading CT scans, and writing images that overlay them."""

"""Image files of any format, as their stored numbers and what the file says about them."""

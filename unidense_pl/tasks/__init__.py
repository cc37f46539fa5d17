"""What a dense task is, and the ten of the Taskonomy benchmark."""

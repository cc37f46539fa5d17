"""A download of Taskonomy: its files, and how they are found and packed."""

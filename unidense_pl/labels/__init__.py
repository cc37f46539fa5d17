"""Users' files: images, masks and annotations, their pairing by name, and what the labels mean."""

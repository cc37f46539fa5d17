"""Files: Taskonomy downloads, rendered rooms, shards, and the images and labels that users bring."""

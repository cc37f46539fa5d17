"""UniBoost: masks from class names alone, captions and answers. Nothing but the command line imports it."""

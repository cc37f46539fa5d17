"""The one few-shot loop and its ridge start. Nothing here knows of files."""

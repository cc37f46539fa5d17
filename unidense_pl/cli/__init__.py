"""The `unidense-pl` command. Nothing else parses arguments."""

"""The stages' data: `prepare`, shards, batches and episodes, and rendered rooms."""

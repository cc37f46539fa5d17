"""What every LightningModule here shares: the optimizer step, DDP, checkpointing and dashboards."""

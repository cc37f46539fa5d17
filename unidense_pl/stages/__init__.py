"""The three stages, as LightningModules around one network."""

"""UniDense's three stages, as LightningModules."""

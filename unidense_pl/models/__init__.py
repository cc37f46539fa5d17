"""The network: backbones, heads and the task encoder, as plain torch modules."""

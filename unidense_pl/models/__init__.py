"""The network: backbones, heads and the task encoder, as plain torch modules."""

from huggingface_hub import constants as hub

# Some sites write "never" as a huge timeout. The hub's HTTP client fails on any above 24 days.
hub.HF_HUB_ETAG_TIMEOUT = min(hub.HF_HUB_ETAG_TIMEOUT, 20 * 24 * 3600)

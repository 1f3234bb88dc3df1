"""What a target says about particular ops. generic.toml explains each key."""

FUSED_SINCE = {"HardSwish": 14, "LayerNormalization": 17, "Gelu": 20, "RMSNormalization": 23, "Swish": 24}
"""The ops that a target may ask to have fused, each with the opset that introduced it."""

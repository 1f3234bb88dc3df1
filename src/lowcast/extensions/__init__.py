"""Front ends and side tools: Paddle, Pulsar2, plugins and batching. Nothing below them imports them."""

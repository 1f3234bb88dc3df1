"""Other tools' files, translated: Paddle models and Pulsar2 configs."""

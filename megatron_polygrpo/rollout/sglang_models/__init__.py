"""Models for SGLang, which imports them in its own environment."""

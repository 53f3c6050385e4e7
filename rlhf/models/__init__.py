"""Loading, adapting, streaming and saving models."""

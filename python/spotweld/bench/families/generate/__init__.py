"""Language models through `generate`, beside stock transformers and vLLM."""

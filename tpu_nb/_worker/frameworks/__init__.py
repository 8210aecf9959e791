"""All that knows JAX or PyTorch. `base.py` says what each folder here provides."""

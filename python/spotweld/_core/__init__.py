"""The private plumbing under every operator: the native library, dispatch and outputs."""

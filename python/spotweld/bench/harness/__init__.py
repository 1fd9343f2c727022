"""How a case is verified and timed. The harness knows no particular operator."""

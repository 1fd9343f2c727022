"""`spotweld generate`, which streams a language model's reply to a prompt."""

"""`spotweld bench`. The command is the interface; nothing here is public."""

"""The results of a run as Markdown tables, as a JSON file and as charts."""

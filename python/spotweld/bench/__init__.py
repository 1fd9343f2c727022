"""`spotweld bench`. The command is the interface, and nothing in this package is public.

`families/` lists the cases, `harness/` verifies and times them, and `report/` prints, saves and
draws the results. `cli.py` puts the three together.
"""

"""`make replicate`: the paper's Table 5 on the Penn Treebank, a box of time at a time.

`__main__.py` sets up the process, and `command.py` trains and then reports.
"""

"""The limits on users' input. `docs/limits.md` lists them, and a test holds the two together."""

TOKEN_CHARACTERS = 10_000
# A line that must be held whole: a record, a row of a table, or a line of a word list or of a
# vector file. A line of plain training text may have any length.
LINE_CHARACTERS = 16_000_000
GRID_POINTS = 100_000
BUCKETS = 1_000
STEPS = 2**31 - 1  # Steps are counted in 32 bits.

"""Speed beside peers. Not shipped."""

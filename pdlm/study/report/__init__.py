"""Tables, figures and a page for a run, a sweep or a search."""

"""A snapshot as a JSON document, and that document as tables, CSV or a page."""

"""The command line: it parses flags, calls down and prints."""

"""The data model and the words that every other package shares."""

"""Changes and findings to text, JSON, Markdown, annotations and JUnit XML."""

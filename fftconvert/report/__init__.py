"""Text, JSON, JUnit, Markdown and HTML, all from the same Reports."""

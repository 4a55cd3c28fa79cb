"""Read the result tables and format them as text or HTML, without importing torch."""

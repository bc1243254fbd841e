"""Reports for people to read: terminal tables and HTML pages."""

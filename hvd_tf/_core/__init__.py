"""Starting, ending and describing a job. Knows no framework."""

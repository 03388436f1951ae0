"""Starting ranks in the tasks of a Spark barrier stage."""

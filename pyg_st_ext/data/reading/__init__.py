"""Reading a series and its graph from the files that users have. Nothing in a file is ever run."""

"""Cut files into blocks as they are read, for sources that have no index."""

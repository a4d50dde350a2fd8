"""The network for tables and its training, on which five of the methods build."""

"""One file for each format of table, and the steps that several of them share."""

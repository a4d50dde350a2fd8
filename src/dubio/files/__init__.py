"""Reading and writing tables, and the text in their cells. Nothing here models anything."""

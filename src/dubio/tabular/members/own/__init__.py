"""The user's own model as a member: asking it, knowing it again, and checking its rows."""

"""Jobs that run on several real ranks."""

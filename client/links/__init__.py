"""The connection to one server: its address, its session, its health and its pace."""

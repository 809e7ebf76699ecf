"""Real-time scoring: the event log, the state that follows it, and the HTTP application."""

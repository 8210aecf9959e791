"""What runs in a service's pods. Like the supervisor, it needs only the standard library."""

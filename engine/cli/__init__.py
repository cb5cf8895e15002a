"""The `engine` command. Only this package prints, handles signals or chooses an event loop."""

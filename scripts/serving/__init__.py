"""Parts shared by the scripts that measure a server."""

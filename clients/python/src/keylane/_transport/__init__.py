"""How the SDK reaches servers: addresses, connections, and streams that reconnect."""

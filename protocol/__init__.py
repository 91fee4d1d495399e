"""Messages, their codec, sockets, and the clients with which roles reach one another."""
